//! The CPU's top logits, against sorting the whole row.

use shohin_backend::{Backend, Candidate};
use shohin_cpu::{Cpu, Isa};
use shohin_testkit::Random;

/// Not whole vectors.
const VOCABULARY: usize = 30_011;

/// What each tier selects from `rows`.
fn selections(rows: &[Vec<f32>]) -> Vec<Vec<Option<Vec<Candidate>>>> {
    let select = |isa| {
        let mut cpu = Cpu::new(Some(isa), 3).unwrap();
        let mut logits = cpu.new_buffer(rows.len(), VOCABULARY).unwrap();
        cpu.write(&rows.concat(), &mut logits);
        cpu.select_top_logits(&mut logits);
        let selected = (0..rows.len()).map(|row| cpu.top_logits(&logits, row).map(<[_]>::to_vec)).collect();
        cpu.write(&rows[0], &mut logits);
        assert!(cpu.top_logits(&logits, 0).is_none(), "a selection outlived its logits");
        selected
    };
    Isa::available().into_iter().map(select).collect()
}

#[test]
fn the_top_logits_begin_the_sorted_row_and_split_no_tie() {
    let mut random = Random::new(1);
    let mut rows = Vec::from_iter((0..5).map(|_| random.floats(VOCABULARY, -20.0, 20.0)));
    rows[1].iter_mut().for_each(|logit| *logit = (*logit * 4.0).round());
    rows[2].iter_mut().for_each(|logit| *logit -= 30.0);
    rows[3][VOCABULARY - 1] = 99.0;
    rows[4][VOCABULARY / 3..].fill(f32::NEG_INFINITY);
    for selected in selections(&rows) {
        for (row, best) in rows.iter().zip(selected) {
            let (best, mut sorted) = (best.unwrap(), Vec::from_iter(Candidate::all(row)));
            sorted.sort();
            assert!(best.len() >= 96 && sorted.starts_with(&best));
            assert!(sorted[best.len()].logit < sorted[best.len() - 1].logit);
        }
    }
}

#[test]
fn a_row_that_overflowed_or_is_all_ties_must_be_read_whole() {
    let mut random = Random::new(2);
    let faults =
        [(777, f32::NAN), (VOCABULARY - 1, f32::NAN), (20_000, f32::INFINITY), (0, f32::NEG_INFINITY)];
    let mut rows = Vec::from(faults.map(|(token, logit)| {
        let mut row = random.floats(VOCABULARY, -20.0, 20.0);
        row[token] = logit;
        row
    }));
    rows.push(vec![1.0; VOCABULARY]);
    assert!(selections(&rows).iter().flatten().all(Option::is_none));
}
