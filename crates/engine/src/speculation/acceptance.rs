//! Learns how likely a draft token is to be accepted.
//!
//! A drafter sorts its proposals into classes by confidence. The probability of acceptance is a logistic function of
//! two learnt terms: one for the class, which settles, and one for all classes, which follows the text.

use crate::Token;

#[derive(Clone, Copy, Debug)]
pub struct Proposal {
    pub token: Token,
    /// How sure the drafter is, on the scale that p-min applies to.
    pub confidence: f64,
    /// The learnt probability that it is accepted.
    pub probability: f64,
    class: usize,
}

struct Class {
    logit: f64,
    /// The share of recent proposals in this class.
    share: f64,
    proposals: f64,
}

pub struct AcceptanceModel {
    classes: Vec<Class>,
    shift: f64,
    pub proposals: u64,
    pub hits: u64,
}

impl AcceptanceModel {
    /// Starts from an initial probability for each class.
    pub fn new(probabilities: Vec<f64>) -> Self {
        let share = 1.0 / probabilities.len() as f64;
        let class = |probability: f64| Class {
            logit: (probability / (1.0 - probability)).ln(),
            share,
            proposals: 0.0,
        };
        Self { classes: probabilities.into_iter().map(class).collect(), shift: 0.0, proposals: 0, hits: 0 }
    }

    /// If the drafter gives no `confidence`, the learnt probability is used for it.
    pub fn propose(&self, token: Token, class: usize, confidence: Option<f64>) -> Proposal {
        let probability = self.probability(&self.classes[class]);
        Proposal { token, confidence: confidence.unwrap_or(probability), probability, class }
    }

    /// The expectation of `value` over the acceptance probability of the next proposal.
    pub fn expect(&self, value: impl Fn(f64) -> f64) -> f64 {
        self.classes.iter().map(|class| class.share * value(self.probability(class))).sum()
    }

    /// Each learning rate starts high, and decays to a floor so that the estimates keep adapting.
    pub fn learn(&mut self, proposal: Proposal, actual: Token) {
        let hit = proposal.token == actual;
        let error = f64::from(hit) - self.probability(&self.classes[proposal.class]);
        let seen = self.proposals as f64;
        self.shift += error * (4.0 / (seen + 8.0)).max(0.12);
        let decay = (1.0 / (seen + 8.0)).max(0.02);
        self.classes.iter_mut().for_each(|class| class.share *= 1.0 - decay);
        let class = &mut self.classes[proposal.class];
        class.logit += error * (3.0 / (class.proposals + 8.0)).max(0.04);
        class.share += decay;
        class.proposals += 1.0;
        self.proposals += 1;
        self.hits += u64::from(hit);
    }

    fn probability(&self, class: &Class) -> f64 {
        1.0 / (1.0 + (-class.logit - self.shift).exp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_learns_its_rate_despite_a_wrong_prior() {
        let mut acceptance = AcceptanceModel::new(vec![0.9, 0.1]);
        for round in 0..500 {
            acceptance.learn(acceptance.propose(0, 0, None), (round % 4 != 0).into());
            acceptance.learn(acceptance.propose(0, 1, None), (round % 10 == 0).into());
        }
        let [rare, usual] = [0, 1].map(|class| acceptance.propose(0, class, None).probability);
        assert!((rare - 0.25).abs() < 0.05 && (usual - 0.9).abs() < 0.05, "{rare} {usual}");
        assert!((acceptance.expect(|probability| probability) - (rare + usual) / 2.0).abs() < 0.02);
    }
}
