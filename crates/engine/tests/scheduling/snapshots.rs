//! Where a hybrid's chats resume.

use shohin_engine::Token;
use shohin_testkit::{Family, TinyModel};

use crate::harness::{ASSISTANT_HEADER, Drafter, Harness, Setup, request, roofline, text};

const THINK: Token = 264;

pub fn hybrid() -> Setup {
    Setup { target: TinyModel::narrow().hybrid().gguf(), context: 8192, ..Setup::default() }
}

pub fn turn(role: &str, content: &[Token]) -> Vec<Token> {
    let role = role.bytes().map(Token::from);
    [262].into_iter().chain(role).chain([10]).chain(content.iter().copied()).chain([263, 10]).collect()
}

/// The prompt for the assistant's next turn, which opens its reasoning.
pub fn ask(history: &[Token]) -> Vec<Token> {
    [history, &ASSISTANT_HEADER, &[THINK, 10]].concat()
}

fn reused(harness: &mut Harness, prompt: &[Token]) -> usize {
    harness.run(request(prompt, 30)).summary().reused_tokens
}

#[test]
fn turn_with_stripped_reasoning_resumes_at_its_header() {
    let file = TinyModel::narrow().hybrid().dflash(Family::Dflash2);
    for attached in [None, Some(Drafter { file, cost: roofline(0.01, 8), size: 0.01 })] {
        let mut harness = Harness::new(Setup { attached, ..hybrid() });
        let mut history = turn("user", &[1]);
        assert_eq!(reused(&mut harness, &ask(&history)), 0);
        for round in 0..3 {
            let header_end = history.len() + ASSISTANT_HEADER.len();
            history.extend([turn("assistant", &text(round, 9)), turn("user", &[2])].concat());
            assert_eq!(reused(&mut harness, &ask(&history)), header_end);
        }
    }
}

#[test]
fn a_reply_that_is_kept_whole_and_a_prompt_that_comes_again_are_not_read_again() {
    for prompt in [text(0, 100), [turn("user", &text(0, 100)), ASSISTANT_HEADER.to_vec()].concat()] {
        let mut harness = Harness::new(hybrid());
        let reply = harness.run(request(&prompt, 30)).tokens();
        assert_eq!(reused(&mut harness, &[&prompt[..], &reply, &[1, 2]].concat()), prompt.len() + 29);
        assert_eq!(reused(&mut harness, &prompt), prompt.len() - 1);
    }
}

#[test]
fn a_new_chat_resumes_after_the_system_turn() {
    let mut harness = Harness::new(hybrid());
    let system = turn("system", &text(0, 300));
    let hits = [1, 2]
        .map(|seed| reused(&mut harness, &ask(&[system.clone(), turn("user", &text(seed, 40))].concat())));
    assert_eq!(hits, [0, system.len() + 1]);
}

#[test]
fn diverging_prompts_resume_at_an_interval_snapshot_then_at_the_branch() {
    let mut harness = Harness::new(hybrid());
    let shared = text(0, 1200);
    assert_eq!(
        [256, 257, 258].map(|first| reused(&mut harness, &[&shared[..], &[first; 50]].concat())),
        [0, 1024, 1200]
    );
}

#[test]
fn prompts_that_come_together_read_their_common_prefix_once() {
    let mut harness = Harness::new(hybrid());
    let shared = text(0, 700);
    let replies = harness.run_all((0..4).map(|user| request(&[shared.clone(), vec![user; 10]].concat(), 5)));
    assert_eq!(replies.iter().map(|reply| reply.summary().read_tokens).sum::<usize>(), 700 + 4 * 10);
}

#[test]
fn snapshot_limit_keeps_the_last_turn_and_the_system_turn() {
    let mut harness = Harness::new(Setup { chat_snapshots: 5, ..hybrid() });
    let system = turn("system", &text(0, 1100));
    let mut history = system.clone();
    let mut header_end = 0;
    for round in 1..20 {
        history.extend(turn("user", &text(round, 30)));
        assert_eq!(reused(&mut harness, &ask(&history)), header_end);
        header_end = history.len() + ASSISTANT_HEADER.len();
        history.extend(turn("assistant", &text(100 + round, 20)));
    }
    // Each snapshot has a last page of its own.
    let most =
        (history.len() / 128 + 6) * harness.page_bytes + 5 * (harness.kv_limit / 1000 - harness.page_bytes);
    assert!(harness.record.lock().unwrap().kv_bytes() <= most);
    assert!(reused(&mut harness, &ask(&[system.clone(), turn("user", &[3])].concat())) > system.len());
}

#[test]
fn short_requests_do_not_evict_a_long_chat() {
    let mut harness = Harness::new(Setup { pages: 12, states: 4, ..hybrid() });
    let chat = turn("user", &text(0, 900));
    reused(&mut harness, &ask(&chat));
    (1..30).for_each(|side| _ = reused(&mut harness, &ask(&turn("user", &text(side, 20)))));
    assert_eq!(reused(&mut harness, &ask(&chat)), chat.len() + ASSISTANT_HEADER.len());
    assert!(harness.record.lock().unwrap().peak_kv_bytes <= harness.kv_limit);
}

#[test]
fn abandoned_replies_do_not_evict_the_resumed_turn() {
    let mut harness = Harness::new(Setup { pages: 20, states: 3, ..hybrid() });
    let mut history = Vec::new();
    let mut header_end = 0;
    for round in 0..10 {
        history.extend(turn("user", &text(round, 20)));
        assert_eq!(
            harness.run(request(&ask(&history), 400)).summary().reused_tokens,
            header_end,
            "turn {round}"
        );
        header_end = history.len() + ASSISTANT_HEADER.len();
        history.extend(turn("assistant", &text(100 + round, 10)));
    }
}

#[test]
fn rewritten_tool_loop_stays_within_the_snapshot_limit() {
    let mut harness = Harness::new(Setup { chat_snapshots: 6, ..hybrid() });
    let mut history = Vec::new();
    for round in 0..6 {
        history.extend(turn("user", &text(round, 20)));
        let mut with_reasoning = history.clone();
        for call in 0..3 {
            reused(&mut harness, &ask(&with_reasoning));
            with_reasoning.extend([turn("assistant", &[THINK, call]), turn("user", &text(50, 20))].concat());
            history.extend([turn("assistant", &[call]), turn("user", &text(50, 20))].concat());
        }
    }
    let page = harness.page_bytes;
    let state = harness.kv_limit / 1000 - harness.page_bytes;
    // The last loop's own replies have not yet been seen to be dropped.
    assert!(harness.record.lock().unwrap().kv_bytes() <= (history.len() / 128 + 8) * page + 7 * state);
}

/// A hybrid whose state is as large as 18 pages, as in the 27B, with room for `tokens` of KV and a few states.
fn tight_hybrid(tokens: usize, states: usize) -> Harness {
    let tiny = TinyModel { recurrence: [1, 9, 128], ..TinyModel::narrow().hybrid() };
    let pages = tokens / 128 + 20;
    let harness = Harness::new(Setup {
        target: tiny.gguf(),
        context: 16384,
        pages,
        states,
        chat_snapshots: 6,
        ..Setup::default()
    });
    assert_eq!(harness.handle.info().fixed_bytes() / harness.page_bytes, 18);
    harness
}

/// Runs one-off requests, as for titles and summaries. Every second one begins with the agent's own system prompt.
fn run_side_requests(harness: &mut Harness, system: &[Token], seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let instructions =
            if seed % 2 == 0 { [&system[..300], &text(8000, 50)].concat() } else { text(8001, 200) };
        reused(harness, &ask(&[turn("system", &instructions), turn("user", &text(seed, 300))].concat()));
    }
}

#[test]
fn side_requests_do_not_evict_an_agents_system_prompt() {
    let system = text(0, 7814);
    let mut harness = tight_hybrid(system.len(), 3);
    let mut history = turn("system", &system);
    for round in 0..3 {
        history.extend(turn("user", &text(1000 + round, 40)));
        let hit = reused(&mut harness, &ask(&history));
        assert!(round == 0 || hit >= 7825, "turn {round} reused {hit}");
        history.extend(turn("assistant", &text(2000 + round, 20)));
        if round < 2 {
            run_side_requests(&mut harness, &system, 1 + 30 * round..31 + 30 * round);
        }
    }
    assert!(harness.record.lock().unwrap().peak_kv_bytes <= harness.kv_limit);
}

#[test]
fn system_snapshot_lasts_as_long_as_its_chat() {
    let system = text(0, 3200);
    let mut harness = tight_hybrid(7200, 3);
    let mut history = turn("system", &system);
    for round in 1..=10 {
        history.extend(turn("user", &text(1000 + round, 400)));
        reused(&mut harness, &ask(&history));
        history.extend(turn("assistant", &text(2000 + round, 20)));
        run_side_requests(&mut harness, &system, round..round + 1);
    }
    let new_chat = ask(&[turn("system", &system), turn("user", &[1])].concat());
    assert!(reused(&mut harness, &new_chat) > system.len());
}

#[test]
fn long_reasoning_does_not_outlive_the_prompt_that_it_follows() {
    let mut harness = tight_hybrid(0, 2);
    let mut history = turn("user", &text(0, 1100));
    harness.run(request(&ask(&history), 800));
    let header_end = history.len() + ASSISTANT_HEADER.len();
    reused(&mut harness, &ask(&turn("user", &[1])));
    history.extend([turn("assistant", &[2]), turn("user", &[3])].concat());
    assert_eq!(reused(&mut harness, &ask(&history)), header_end);
}

#[test]
fn finished_chat_gives_way_to_a_shorter_one_that_goes_on() {
    let mut harness = tight_hybrid(1000, 2);
    reused(&mut harness, &ask(&[turn("system", &text(0, 3000)), turn("user", &[1])].concat()));
    let mut history = turn("user", &text(1, 1000));
    let mut hits = Vec::new();
    for round in 0..4 {
        hits.push(reused(&mut harness, &ask(&history)));
        history.extend([turn("assistant", &[round]), turn("user", &[3])].concat());
    }
    assert!(hits[2..].iter().all(|&hit| hit > 1000), "{hits:?}");
}
