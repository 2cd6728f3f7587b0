//! A guide, and models that write under it.

use std::sync::Arc;

use shohin_text::{
    CallSyntax, Calls, Format, Grammars, Guide, Result, Rules, Section, Token, Tokenizer, Tool,
};

use crate::{END, tokenizer};

pub struct Bench {
    pub tokenizer: Arc<Tokenizer>,
    size: usize,
    pub guide: Guide,
}

pub fn bench(with_tags: bool, rules: Rules) -> Result<Bench> {
    let (tokenizer, size) = tokenizer(with_tags);
    Ok(Bench {
        guide: Guide::new(Arc::new(Grammars::new(tokenizer.clone(), size, &[END])?), rules)?,
        tokenizer,
        size,
    })
}

pub fn free(start: Section) -> Rules {
    Rules { start, reasoning_budget: None, format: None, calls: None }
}

pub fn formatted(format: Format) -> Result<Bench> {
    bench(true, Rules { format: Some((format, "field")), ..free(Section::Content) })
}

pub fn calls(syntax: CallSyntax, tools: &[Tool], required: bool) -> Rules {
    Rules {
        calls: Some(Calls { tools: tools.into(), syntax, required, parallel: true }),
        ..free(Section::Content)
    }
}

impl Bench {
    fn allowed(&self, guide: &mut Guide) -> Vec<Token> {
        let mut logits = vec![0.0; self.size];
        guide.allowed().unwrap().iter().for_each(|allowed| allowed.apply(&mut logits));
        (0..self.size as Token).filter(|&token| logits[token as usize] == 0.0).collect()
    }

    /// Whether a model that wanted to write `text`, and then to stop, could.
    pub fn accepts(&self, text: &str) -> bool {
        let (mut guide, mut rest) = (self.guide.clone(), text.as_bytes());
        while !rest.is_empty() {
            let fitting = self
                .allowed(&mut guide)
                .into_iter()
                .filter(|&token| rest.starts_with(self.tokenizer.bytes(token)));
            let Some(token) = fitting
                .max_by_key(|&token| self.tokenizer.bytes(token).len())
                .filter(|&token| !self.tokenizer.bytes(token).is_empty())
            else {
                return false;
            };
            guide.advance(token).unwrap();
            rest = &rest[self.tokenizer.bytes(token).len()..];
        }
        self.allowed(&mut guide).contains(&END)
    }

    /// What a model writes that picks among the allowed tokens blindly.
    pub fn ramble(&self, seed: u64) -> String {
        let (mut guide, mut bytes, mut state) = (self.guide.clone(), Vec::new(), seed);
        loop {
            let (forced, allowed) = (guide.clone().forced(), self.allowed(&mut guide));
            assert!(forced.is_none_or(|forced| allowed == [forced]) && bytes.len() < 20_000);
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            match allowed[(state >> 33) as usize % allowed.len()] {
                END => return String::from_utf8(bytes).unwrap(),
                token => {
                    guide.advance(token).unwrap();
                    bytes.extend(self.tokenizer.bytes(token));
                }
            }
        }
    }
}
