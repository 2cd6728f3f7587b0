//! Two models that share one budget.

use shohin_engine::{Budget, Finish};

use crate::harness::{Harness, Setup, request, text};

/// Two harnesses that share a budget of `pages` pages.
fn sharing(pages: usize) -> ([Harness; 2], Budget) {
    let alone = Harness::new(Setup { pages, states: 0, ..Setup::default() });
    let budget = Budget::new(alone.kv_limit);
    ([(); 2].map(|()| Harness::new(Setup { budget: Some(budget.clone()), ..Setup::default() })), budget)
}

fn run_both(harnesses: &mut [Harness; 2], budget: &Budget) {
    for _ in 0..5000 {
        let is_busy = harnesses.each_mut().map(|harness| harness.scheduler.step());
        assert!(budget.used() <= budget.limit());
        if is_busy == [false; 2] {
            return;
        }
    }
    panic!("the two wait for each other");
}

#[test]
fn idle_model_with_the_larger_cache_evicts_first() {
    let (mut harnesses, budget) = sharing(8);
    harnesses[0].run(request(&text(0, 700), 1));
    harnesses[1].run(request(&text(1, 100), 1));
    let reply = harnesses[1].submit(request(&text(2, 300), 1)).unwrap();
    run_both(&mut harnesses, &budget);
    assert_eq!(reply.summary().finish, Finish::Length);
    assert_eq!(harnesses[1].run(request(&text(1, 100), 1)).summary().reused_tokens, 99);
    assert!(harnesses[0].record.lock().unwrap().kv_bytes() <= 4 * harnesses[0].page_bytes);
}

#[test]
fn answers_that_do_not_fit_together_both_finish_unchanged() {
    let requests = [0, 1].map(|seed| request(&text(seed, 200), 250));
    let expected = requests.clone().map(|request| Harness::new(Setup::default()).run(request).tokens());
    let (mut harnesses, budget) = sharing(5);
    let replies = [0, 1].map(|index| harnesses[index].submit(requests[index].clone()).unwrap());
    run_both(&mut harnesses, &budget);
    assert_eq!(replies.map(|reply| reply.tokens()), expected);
}
