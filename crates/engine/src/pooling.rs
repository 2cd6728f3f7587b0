//! From the hidden states of a text's tokens to its embedding.

use crate::{Error, Event, Result};

/// How the states of a text's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// They do not: each token gets a vector of its own.
    None,
    /// Their mean.
    Mean,
    /// The first token's, which BERT calls `[CLS]`.
    Cls,
    /// The last token's.
    Last,
}

impl Pooling {
    /// In the order of GGUF's `pooling_type`.
    pub(crate) const ALL: [Self; 4] = [Self::None, Self::Mean, Self::Cls, Self::Last];
}

/// Pools the events of a request for an [embedding](crate::Request::embedding). It takes the states in order, so the
/// result does not depend on how the text was cut into steps.
pub struct Pooler {
    pooling: Pooling,
    vectors: Vec<Vec<f32>>,
    tokens: usize,
}

impl Pooler {
    /// A pooler that has seen no token.
    pub fn new(pooling: Pooling) -> Self {
        Self { pooling, vectors: Vec::new(), tokens: 0 }
    }

    /// Takes an event. After the last, it returns the vectors: one, unless the pooling is [`Pooling::None`].
    pub fn push(&mut self, event: Event) -> Option<Result<Vec<Vec<f32>>>> {
        match event {
            Event::States(state) => self.add(state),
            Event::Done(summary) if self.tokens > 0 && self.tokens == summary.prompt_tokens() => {
                return Some(self.finish());
            }
            // It was cancelled.
            Event::Done(_) => return Some(Err(Error::Stopped)),
            Event::Failed(error) => return Some(Err(error)),
            _ => {}
        }
        None
    }

    fn add(&mut self, state: Vec<f32>) {
        self.tokens += 1;
        match (self.pooling, self.vectors.first_mut()) {
            (Pooling::None, _) | (_, None) => self.vectors.push(state),
            (Pooling::Mean, Some(sums)) => sums.iter_mut().zip(state).for_each(|(sum, value)| *sum += value),
            (Pooling::Last, Some(last)) => *last = state,
            (Pooling::Cls, Some(_)) => {}
        }
    }

    fn finish(&mut self) -> Result<Vec<Vec<f32>>> {
        if self.pooling == Pooling::Mean {
            self.vectors[0].iter_mut().for_each(|sum| *sum /= self.tokens as f32);
        }
        let is_finite = self.vectors.iter().flatten().all(|value| value.is_finite());
        if is_finite { Ok(std::mem::take(&mut self.vectors)) } else { Err(Error::NotFinite) }
    }
}

/// Scales `vector` to a length of 1, unless it is all zeros.
pub fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    if length > 0.0 {
        vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
}
