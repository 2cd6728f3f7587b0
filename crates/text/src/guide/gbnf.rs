//! From llama.cpp's grammar format to llguidance's.
//!
//! GBNF has no lexer, and llguidance has a greedy one. Whatever is free of recursion becomes one regular
//! expression, which is both exact and fast. A recursive rule gets such runs as its words, and each of
//! those takes all that it can. So the output always fits the grammar, though a grammar that needs a word
//! to stop short, just before a recursive rule, loses those sentences.

use std::collections::BTreeMap;

use super::grammars::quoted;
use crate::{Error, Result};

const MAX_RULES: usize = 2000;
const MAX_NESTING: usize = 32;

enum Node<'a> {
    /// In Lark.
    Atom(String),
    Rule(&'a str),
    Sequence(Vec<Self>),
    Choice(Vec<Self>),
    /// With Lark's suffix for how often.
    Repeat(Box<Self>, String),
}

impl<'a> Node<'a> {
    fn first_rule(&self, is_wanted: &impl Fn(&str) -> bool) -> Option<&'a str> {
        match self {
            Self::Atom(_) => None,
            Self::Rule(name) => is_wanted(name).then_some(name),
            Self::Sequence(nodes) | Self::Choice(nodes) => {
                nodes.iter().find_map(|node| node.first_rule(is_wanted))
            }
            Self::Repeat(node, _) => node.first_rule(is_wanted),
        }
    }
}

pub fn to_lark(source: &str) -> Result<String> {
    let rules = Parser { source, rest: source }.rules()?;
    let undefined = rules.values().find_map(|body| body.first_rule(&|name| !rules.contains_key(name)));
    if let Some(name) = undefined.or((!rules.contains_key("root")).then_some("root")) {
        return Err(Error::Grammar(format!("the rule {name:.60} is not defined")));
    }
    let mut writer = Writer { names: BTreeMap::new(), lines: Vec::new(), words: 0 };
    // A rule is regular if all that it refers to is, which no rule in a cycle ever comes to be.
    loop {
        let known = writer.names.len();
        for (&name, body) in &rules {
            if !writer.names.contains_key(name)
                && body.first_rule(&|name| !writer.names.contains_key(name)).is_none()
            {
                let word = writer.word(std::slice::from_ref(body));
                writer.names.insert(name, word);
            }
        }
        if writer.names.len() == known {
            break;
        }
    }
    let recursive: Vec<_> = rules.iter().filter(|(name, _)| !writer.names.contains_key(*name)).collect();
    writer
        .names
        .extend(recursive.iter().enumerate().map(|(index, (name, _))| (**name, format!("rule{index}"))));
    for (name, body) in recursive {
        let phrase = writer.phrase(body);
        writer.lines.push(format!("{}: {phrase}", writer.names[name]));
    }
    Ok(format!("start: {}\n{}", writer.names["root"], writer.lines.join("\n")))
}

struct Writer<'a> {
    /// Lark's terminals are in capitals.
    names: BTreeMap<&'a str, String>,
    lines: Vec<String>,
    words: usize,
}

impl Writer<'_> {
    fn is_regular(&self, node: &Node<'_>) -> bool {
        node.first_rule(&|name| self.names[name].starts_with("rule")).is_none()
    }

    /// Defines a terminal for a run of regular nodes.
    fn word(&mut self, nodes: &[Node<'_>]) -> String {
        self.words += 1;
        self.lines.push(format!("WORD{}: {}", self.words, self.pattern_of(nodes, " ")));
        format!("WORD{}", self.words)
    }

    fn pattern_of(&self, nodes: &[Node<'_>], joint: &str) -> String {
        let pattern = |node: &Node<'_>| match node {
            Node::Atom(text) => text.clone(),
            Node::Rule(name) => self.names[name].clone(),
            Node::Sequence(nodes) => self.pattern_of(nodes, " "),
            Node::Choice(nodes) => self.pattern_of(nodes, " | "),
            Node::Repeat(node, suffix) => {
                format!("({}{suffix})", self.pattern_of(std::slice::from_ref(node), " "))
            }
        };
        if nodes.is_empty() {
            quoted("")
        } else {
            format!("({})", Vec::from_iter(nodes.iter().map(pattern)).join(joint))
        }
    }

    fn phrase(&mut self, node: &Node<'_>) -> String {
        match node {
            Node::Sequence(nodes) if nodes.is_empty() => quoted(""),
            Node::Rule(name) => self.names[name].clone(),
            Node::Sequence(nodes) => {
                let runs: Vec<_> = nodes.chunk_by(|a, b| self.is_regular(a) && self.is_regular(b)).collect();
                let phrase =
                    |run: &[Node<'_>]| if run.len() > 1 { self.word(run) } else { self.phrase(&run[0]) };
                Vec::from_iter(runs.into_iter().map(phrase)).join(" ")
            }
            Node::Choice(nodes) if !self.is_regular(node) => {
                format!("({})", Vec::from_iter(nodes.iter().map(|node| self.phrase(node))).join(" | "))
            }
            Node::Repeat(inner, suffix) if !self.is_regular(node) => {
                format!("({}){suffix}", self.phrase(inner))
            }
            _ => self.word(std::slice::from_ref(node)),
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
            Node::Atom(quoted(&text))
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            Node::Atom("/(?s:.)/".to_owned())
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
        Ok(Node::Atom(format!("/[{class}]/")))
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
