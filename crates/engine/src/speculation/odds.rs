//! How often a drafter is right.
//!
//! A drafter sorts its guesses into classes by how sure it is. A guess's chance is a logistic function of
//! two learnt terms: one for its class, which settles, and one for all classes, which follows the text.

use crate::Token;

#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: Token,
    /// How sure the drafter is, on the scale that p-min applies to.
    pub confidence: f64,
    /// How often such guesses are right.
    pub chance: f64,
    class: usize,
}

struct Class {
    logit: f64,
    /// Of recent guesses.
    share: f64,
    guesses: f64,
}

pub struct Odds {
    classes: Vec<Class>,
    shift: f64,
    pub guesses: u64,
    pub hits: u64,
}

impl Odds {
    /// From a first estimate of each class's chance.
    pub fn new(chances: Vec<f64>) -> Self {
        let share = 1.0 / chances.len() as f64;
        let class = |chance: f64| Class { logit: (chance / (1.0 - chance)).ln(), share, guesses: 0.0 };
        Self { classes: chances.into_iter().map(class).collect(), shift: 0.0, guesses: 0, hits: 0 }
    }

    /// With no `confidence` of the drafter's own, the chance stands for it.
    pub fn guess(&self, token: Token, class: usize, confidence: Option<f64>) -> Guess {
        let chance = self.chance(&self.classes[class]);
        Guess { token, confidence: confidence.unwrap_or(chance), chance, class }
    }

    /// The mean of `value` over the chances that the next guess may turn out to have.
    pub fn expect(&self, value: impl Fn(f64) -> f64) -> f64 {
        self.classes.iter().map(|class| class.share * value(self.chance(class))).sum()
    }

    /// Each rate starts high, and falls to a floor that keeps it able to follow.
    pub fn learn(&mut self, guess: Guess, truth: Token) {
        let hit = guess.token == truth;
        let error = f64::from(hit) - self.chance(&self.classes[guess.class]);
        let seen = self.guesses as f64;
        self.shift += error * (4.0 / (seen + 8.0)).max(0.12);
        let fade = (1.0 / (seen + 8.0)).max(0.02);
        self.classes.iter_mut().for_each(|class| class.share *= 1.0 - fade);
        let class = &mut self.classes[guess.class];
        class.logit += error * (3.0 / (class.guesses + 8.0)).max(0.04);
        class.share += fade;
        class.guesses += 1.0;
        self.guesses += 1;
        self.hits += u64::from(hit);
    }

    fn chance(&self, class: &Class) -> f64 {
        1.0 / (1.0 + (-class.logit - self.shift).exp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_learns_its_own_rate_whatever_was_expected_of_it() {
        let mut odds = Odds::new(vec![0.9, 0.1]);
        for round in 0..500 {
            odds.learn(odds.guess(0, 0, None), (round % 4 != 0).into());
            odds.learn(odds.guess(0, 1, None), (round % 10 == 0).into());
        }
        let [rare, usual] = [0, 1].map(|class| odds.guess(0, class, None).chance);
        assert!((rare - 0.25).abs() < 0.05 && (usual - 0.9).abs() < 0.05, "{rare} {usual}");
        assert!((odds.expect(|chance| chance) - (rare + usual) / 2.0).abs() < 0.02);
    }
}
