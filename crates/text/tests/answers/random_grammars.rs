//! A GBNF grammar lets every one of its sentences be written.

use shohin_testkit::Random;
use shohin_text::Format;

use crate::bench::formatted;

const RULES: [&str; 3] = ["root", "one", "two"];
/// They overlap, so that a lexer that took the longest would lose sentences.
const TEXTS: [&str; 7] = ["a", "aa", "ab", "b", " ", "a é", ""];
const CLASSES: [(&str, &[&str]); 3] = [("[ab]", &["a", "b"]), ("[^b]", &["a", " ", "é"]), (".", &["b", "é"])];
const REPEATS: [(&str, usize, usize); 5] =
    [("?", 0, 1), ("*", 0, 3), ("+", 1, 3), ("{2}", 2, 2), ("{1,2}", 1, 2)];

enum Node {
    Text(&'static str),
    Class(usize),
    Rule(usize),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat(Box<Node>, usize),
}

impl Node {
    fn random(random: &mut Random, depth: usize) -> Self {
        let several =
            |random: &mut Random| (0..2 + random.below(2)).map(|_| Self::random(random, depth - 1)).collect();
        match random.below(if depth == 0 { 4 } else { 9 }) {
            0 | 1 => Self::Text(TEXTS[random.below(TEXTS.len())]),
            2 => Self::Class(random.below(CLASSES.len())),
            3 => Self::Rule(random.below(RULES.len())),
            4..=6 => Self::Sequence(several(random)),
            7 => Self::Choice(several(random)),
            _ => Self::Repeat(Box::new(Self::random(random, depth - 1)), random.below(REPEATS.len())),
        }
    }

    fn gbnf(&self) -> String {
        let group =
            |nodes: &[Self], joint| format!("({})", Vec::from_iter(nodes.iter().map(Self::gbnf)).join(joint));
        match self {
            Self::Text(text) => format!("\"{text}\""),
            Self::Class(class) => CLASSES[*class].0.to_owned(),
            Self::Rule(rule) => RULES[*rule].to_owned(),
            Self::Sequence(nodes) => group(nodes, " "),
            Self::Choice(nodes) => group(nodes, " | "),
            Self::Repeat(node, repeat) => format!("({}){}", node.gbnf(), REPEATS[*repeat].0),
        }
    }

    /// Each rule is a text or a node. The text is taken once `fuel` has run out, so that the sentence ends.
    fn sentence(&self, rules: &[(Self, Self)], random: &mut Random, fuel: &mut usize) -> String {
        match self {
            Self::Text(text) => (*text).to_owned(),
            Self::Class(class) => CLASSES[*class].1[random.below(CLASSES[*class].1.len())].to_owned(),
            Self::Rule(rule) => {
                *fuel = fuel.saturating_sub(1);
                let (text, node) = &rules[*rule];
                if *fuel == 0 || random.below(4) == 0 { text } else { node }.sentence(rules, random, fuel)
            }
            Self::Sequence(nodes) => nodes.iter().map(|node| node.sentence(rules, random, fuel)).collect(),
            Self::Choice(nodes) => nodes[random.below(nodes.len())].sentence(rules, random, fuel),
            Self::Repeat(node, repeat) => {
                let (_, least, most) = REPEATS[*repeat];
                (0..least + random.below(most - least + 1))
                    .map(|_| node.sentence(rules, random, fuel))
                    .collect()
            }
        }
    }
}

#[test]
fn random_grammars_accept_their_own_random_sentences() {
    for seed in 0..300 {
        let random = &mut Random::new(seed);
        let rules = RULES.map(|_| (Node::Text(TEXTS[random.below(TEXTS.len())]), Node::random(random, 2)));
        let lines = RULES
            .iter()
            .zip(&rules)
            .map(|(name, (text, node))| format!("{name} ::= {} | {}\n", text.gbnf(), node.gbnf()));
        let grammar = String::from_iter(lines);
        let bench =
            formatted(Format::Gbnf(grammar.clone())).unwrap_or_else(|error| panic!("{grammar}{error}"));
        for _ in 0..6 {
            let sentence = Node::Rule(0).sentence(&rules, random, &mut 6);
            assert!(bench.accepts(&sentence), "seed {seed}: {grammar}refuses {sentence:?}");
        }
    }
}

#[test]
fn a_word_may_stop_short_before_a_recursive_rule() {
    let arithmetic = "root ::= sum\nsum ::= term (ws [+-] ws term)* ws\nterm ::= [0-9]+ ws | \"(\" ws sum \")\"\nws ::= \" \"?";
    for (grammar, good, bad) in [
        ("root ::= t \" +\"\nt ::= \"x\" | \"x (\" t \")\"", ["x +", "x (x) +"], "x"),
        (arithmetic, ["1 + (2 -3 ) ", "12"], "1 +"),
        ("root ::= \"a\"* t\nt ::= \"a\" | \"a\" t", ["a", "aaa"], ""),
    ] {
        let bench = formatted(Format::Gbnf(grammar.to_owned())).unwrap();
        assert!(good.iter().all(|text| bench.accepts(text)) && !bench.accepts(bad), "{grammar}");
    }
}
