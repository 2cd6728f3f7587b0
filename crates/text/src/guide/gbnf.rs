//! From llama.cpp's grammar format to llguidance's.
//!
//! GBNF has no lexer, and llguidance has a greedy one, which loses any sentence in which a word must stop short. So there
//! are no words. A grammar without recursion becomes one regular expression, which is fast. In any other, each character is
//! a lexeme of its own.

use std::collections::{BTreeMap, BTreeSet};

use super::grammars::{check_size, quoted};
use crate::{Error, Result};

const MAX_BYTES: usize = 1 << 20;
const MAX_RULES: usize = 2000;
const MAX_NESTING: usize = 32;

enum Node<'a> {
    Text(String),
    /// One character, as a Lark terminal.
    Class(String),
    Rule(&'a str),
    Sequence(Vec<Self>),
    Choice(Vec<Self>),
    /// With Lark's suffix for how often.
    Repeat(Box<Self>, String),
}

impl<'a> Node<'a> {
    fn first_rule(&self, is_wanted: &impl Fn(&str) -> bool) -> Option<&'a str> {
        match self {
            Self::Text(_) | Self::Class(_) => None,
            Self::Rule(name) => is_wanted(name).then_some(name),
            Self::Sequence(nodes) | Self::Choice(nodes) => {
                nodes.iter().find_map(|node| node.first_rule(is_wanted))
            }
            Self::Repeat(node, _) => node.first_rule(is_wanted),
        }
    }
}

pub fn to_lark(source: &str) -> Result<String> {
    check_size(source, MAX_BYTES)?;
    let rules = Parser { source, rest: source }.rules()?;
    let undefined = rules.values().find_map(|body| body.first_rule(&|name| !rules.contains_key(name)));
    if let Some(name) = undefined.or((!rules.contains_key("root")).then_some("root")) {
        return Err(Error::Grammar(format!("the rule {name:.60} is not defined")));
    }
    let is_recursive = is_recursive(&rules);
    // In Lark, a name in capitals is a terminal, which is to say a regular expression.
    let prefix = if is_recursive { "rule" } else { "RULE" };
    let names = rules.keys().enumerate().map(|(index, &name)| (name, format!("{prefix}{index}"))).collect();
    let writer = Writer { names, splits_text: is_recursive };
    // llguidance reads ahead for as long as there is only one byte to choose, which in `root ::= "a" root` is for ever.
    let options = if is_recursive { "%llguidance {\"no_forcing\": true}\n" } else { "" };
    let mut lark = format!("{options}start: {}\n", writer.names["root"]);
    for (name, body) in &rules {
        lark += &format!("{}: {}\n", writer.names[name], writer.write(body));
    }
    Ok(lark)
}

/// Whether `root` leads to a rule that refers to itself, directly or through others.
fn is_recursive(rules: &BTreeMap<&str, Node<'_>>) -> bool {
    // A rule is regular if all that it refers to is, which no rule in a cycle ever comes to be.
    let mut regular = BTreeSet::new();
    loop {
        let known = regular.len();
        for (&name, body) in rules {
            if !regular.contains(name) && body.first_rule(&|name| !regular.contains(name)).is_none() {
                regular.insert(name);
            }
        }
        if regular.len() == known {
            return !regular.contains("root");
        }
    }
}

struct Writer<'a> {
    /// The name that each rule has in Lark.
    names: BTreeMap<&'a str, String>,
    /// Whether a text is written a character at a time.
    splits_text: bool,
}

impl Writer<'_> {
    fn write(&self, node: &Node<'_>) -> String {
        let group = |parts: Vec<String>, joint: &str| match &parts[..] {
            [] => quoted(""),
            [only] => only.clone(),
            _ => format!("({})", parts.join(joint)),
        };
        let write_all = |nodes: &[Node<'_>]| nodes.iter().map(|node| self.write(node)).collect();
        match node {
            Node::Text(text) if self.splits_text => {
                group(text.split_inclusive(|_| true).map(quoted).collect(), " ")
            }
            Node::Text(text) => quoted(text),
            Node::Class(class) => class.clone(),
            Node::Rule(name) => self.names[name].clone(),
            Node::Sequence(nodes) => group(write_all(nodes), " "),
            Node::Choice(nodes) => group(write_all(nodes), " | "),
            Node::Repeat(node, suffix) => format!("({}{suffix})", self.write(node)),
        }
    }
}

struct Parser<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn fail<T>(&self, fault: &str) -> Result<T> {
        let line = 1 + self.source[..self.source.len() - self.rest.len()].matches('\n').count();
        let next: String = self.rest.chars().take(20).collect();
        Err(Error::Grammar(format!("{fault} on line {line}, before {next:?}")))
    }

    /// Skips whitespace and comments, and then `text` if it is there.
    fn eat(&mut self, text: &str) -> bool {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|char| char != '\n').trim_start();
        }
        self.eat_here(text)
    }

    fn eat_here(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        self.eat("");
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|char| !is_wanted(char)).unwrap_or(self.rest.len()));
        taken
    }

    fn name(&mut self) -> &'a str {
        self.take(|char| char.is_ascii_alphanumeric() || "-_".contains(char))
    }

    fn rules(mut self) -> Result<BTreeMap<&'a str, Node<'a>>> {
        let mut rules = BTreeMap::new();
        while self.eat("") && !self.rest.is_empty() {
            let name = self.name();
            if name.is_empty() || !self.eat("::=") {
                return self.fail("expected a rule's name and ::=");
            }
            rules.insert(name, self.choice(0)?);
            if rules.len() > MAX_RULES {
                return self.fail(&format!("there are more than {MAX_RULES} rules"));
            }
        }
        Ok(rules)
    }

    fn choice(&mut self, depth: usize) -> Result<Node<'a>> {
        let mut options = Vec::new();
        while options.is_empty() || self.eat("|") {
            let mut nodes = Vec::new();
            while let Some(node) = self.item(depth)? {
                nodes.push(self.repeats(node, depth)?);
            }
            options.push(Node::Sequence(nodes));
        }
        Ok(Node::Choice(options))
    }

    fn item(&mut self, depth: usize) -> Result<Option<Node<'a>>> {
        Ok(Some(if self.eat("\"") {
            let mut text = String::new();
            while !self.eat_here("\"") {
                text.push(self.char()?);
            }
            Node::Text(text)
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            Node::Class("/(?s:.)/".to_owned())
        } else if self.eat("(") {
            let inner = if depth < MAX_NESTING {
                self.choice(depth + 1)?
            } else {
                self.fail("the nesting is too deep")?
            };
            if self.eat(")") { inner } else { self.fail("expected )")? }
        } else if self.eat("<") || self.eat("!<") {
            self.fail("a reference to a token cannot be enforced")?
        } else {
            let (before, name) = (self.rest, self.name());
            if name.is_empty() || self.eat("::=") {
                self.rest = before;
                return Ok(None);
            }
            Node::Rule(name)
        }))
    }

    fn class(&mut self) -> Result<Node<'a>> {
        let mut class = if self.eat_here("^") { "^" } else { "" }.to_owned();
        while !self.eat_here("]") {
            let first = self.char()?;
            let last = if !self.rest.starts_with("-]") && self.eat_here("-") { self.char()? } else { first };
            class += &format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        Ok(Node::Class(format!("/[{class}]/")))
    }

    fn char(&mut self) -> Result<char> {
        let (is_escaped, mut chars) = (self.eat_here("\\"), self.rest.chars());
        let Some(char) = chars.next() else { return self.fail("a string or a class is not closed") };
        self.rest = chars.as_str();
        let digits = match char {
            _ if !is_escaped || char.is_ascii_punctuation() => return Ok(char),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return self.fail(&format!("\\{} is not an escape", char.escape_debug())),
        };
        let code = self.rest.get(..digits).and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        let Some(char) = code else { return self.fail("expected a character's number") };
        self.rest = &self.rest[digits..];
        Ok(char)
    }

    fn repeats(&mut self, node: Node<'a>, depth: usize) -> Result<Node<'a>> {
        let suffix = match ["*", "+", "?", "{"].into_iter().find(|sign| self.eat(sign)) {
            None => return Ok(node),
            Some(_) if depth >= MAX_NESTING => return self.fail("the nesting is too deep"),
            Some("{") => {
                let number =
                    |parser: &mut Self| parser.take(|char| char.is_ascii_digit()).parse::<u32>().ok();
                let least = number(self);
                let most = if self.eat(",") { number(self) } else { least };
                match (least, most, self.eat("}")) {
                    (_, Some(0), true) => return Ok(Node::Sequence(Vec::new())),
                    (Some(least), None, true) => format!("{{{least},}}"),
                    (_, Some(most), true) if least <= Some(most) => {
                        format!("{{{},{most}}}", least.unwrap_or(0))
                    }
                    _ => return self.fail("expected {N}, {M,} or {M,N}"),
                }
            }
            Some(sign) => sign.to_owned(),
        };
        self.repeats(Node::Repeat(Box::new(node), suffix), depth + 1)
    }
}
