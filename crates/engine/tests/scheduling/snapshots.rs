//! Where a hybrid's chats resume.

use shohin_engine::Token;
use shohin_testkit::{Family, TinyModel};

use crate::rig::{ASSISTANT_HEADER, Drafter, Rig, Setup, request, roofline, text};

const THINK: Token = 264;

fn hybrid() -> Setup {
    Setup { target: TinyModel::narrow().hybrid().gguf(), context: 8192, ..Setup::default() }
}

fn turn(role: &str, content: &[Token]) -> Vec<Token> {
    let role = role.bytes().map(Token::from);
    [262].into_iter().chain(role).chain([10]).chain(content.iter().copied()).chain([263, 10]).collect()
}

/// The prompt for the assistant's next turn, which opens its reasoning.
fn ask(history: &[Token]) -> Vec<Token> {
    [history, &ASSISTANT_HEADER, &[THINK, 10]].concat()
}

fn reused(rig: &mut Rig, prompt: &[Token]) -> usize {
    rig.run(request(prompt, 30)).summary().reused_tokens
}

#[test]
fn a_turn_whose_reasoning_was_stripped_resumes_at_its_header_however_short_and_with_a_drafter() {
    let file = TinyModel::narrow().hybrid().dflash(Family::Dflash2);
    for attached in [None, Some(Drafter { file, cost: roofline(0.01, 8), size: 0.01 })] {
        let (mut rig, mut history) = (Rig::new(Setup { attached, ..hybrid() }), turn("user", &[1]));
        assert_eq!(reused(&mut rig, &ask(&history)), 0);
        for round in 0..3 {
            let header_end = history.len() + ASSISTANT_HEADER.len();
            history.extend([turn("assistant", &text(round, 9)), turn("user", &[2])].concat());
            assert_eq!(reused(&mut rig, &ask(&history)), header_end);
        }
    }
}

#[test]
fn a_reply_that_is_kept_whole_and_a_prompt_that_comes_again_are_not_read_again() {
    for prompt in [text(0, 100), [turn("user", &text(0, 100)), ASSISTANT_HEADER.to_vec()].concat()] {
        let mut rig = Rig::new(hybrid());
        let reply = rig.run(request(&prompt, 30)).tokens();
        assert_eq!(reused(&mut rig, &[&prompt[..], &reply, &[1, 2]].concat()), prompt.len() + 29);
        assert_eq!(reused(&mut rig, &prompt), prompt.len() - 1);
    }
}

#[test]
fn a_new_chat_resumes_after_the_system_turn() {
    let (mut rig, system) = (Rig::new(hybrid()), turn("system", &text(0, 300)));
    let hits =
        [1, 2].map(|seed| reused(&mut rig, &ask(&[system.clone(), turn("user", &text(seed, 40))].concat())));
    assert_eq!(hits, [0, system.len() + 1]);
}

#[test]
fn a_branch_is_kept_once_it_has_been_seen_and_the_grid_bounds_the_loss_before_that() {
    let (mut rig, shared) = (Rig::new(hybrid()), text(0, 1200));
    assert_eq!(
        [256, 257, 258].map(|first| reused(&mut rig, &[&shared[..], &[first; 50]].concat())),
        [0, 1024, 1200]
    );
}

#[test]
fn prompts_that_come_together_read_their_common_prefix_once() {
    let (mut rig, shared) = (Rig::new(hybrid()), text(0, 700));
    let replies = rig.run_all((0..4).map(|user| request(&[shared.clone(), vec![user; 10]].concat(), 5)));
    assert_eq!(replies.iter().map(|reply| reply.summary().read_tokens).sum::<usize>(), 700 + 4 * 10);
}

#[test]
fn a_long_chat_keeps_to_its_allowance_and_still_resumes_at_its_last_turn_and_its_system_turn() {
    let (mut rig, system) =
        (Rig::new(Setup { chat_snapshots: 5, ..hybrid() }), turn("system", &text(0, 1100)));
    let (mut history, mut header_end) = (system.clone(), 0);
    for round in 1..20 {
        history.extend(turn("user", &text(round, 30)));
        assert_eq!(reused(&mut rig, &ask(&history)), header_end);
        header_end = history.len() + ASSISTANT_HEADER.len();
        history.extend(turn("assistant", &text(100 + round, 20)));
    }
    // Each snapshot has a last page of its own.
    let most = (history.len() / 128 + 6) * rig.page_bytes + 5 * (rig.kv_limit / 1000 - rig.page_bytes);
    assert!(rig.record.lock().unwrap().kv_bytes() <= most);
    assert!(reused(&mut rig, &ask(&[system.clone(), turn("user", &[3])].concat())) > system.len());
}

#[test]
fn short_requests_push_out_each_other_and_not_a_long_chat() {
    let (mut rig, chat) = (Rig::new(Setup { pages: 12, states: 4, ..hybrid() }), turn("user", &text(0, 900)));
    reused(&mut rig, &ask(&chat));
    (1..30).for_each(|side| _ = reused(&mut rig, &ask(&turn("user", &text(side, 20)))));
    assert_eq!(reused(&mut rig, &ask(&chat)), chat.len() + ASSISTANT_HEADER.len());
    assert!(rig.record.lock().unwrap().peak_kv_bytes <= rig.kv_limit);
}

#[test]
fn replies_that_were_dropped_do_not_push_out_the_turn_that_will_be_resumed() {
    let (mut rig, mut history, mut header_end) =
        (Rig::new(Setup { pages: 20, states: 3, ..hybrid() }), Vec::new(), 0);
    for round in 0..10 {
        history.extend(turn("user", &text(round, 20)));
        assert_eq!(rig.run(request(&ask(&history), 400)).summary().reused_tokens, header_end, "turn {round}");
        header_end = history.len() + ASSISTANT_HEADER.len();
        history.extend(turn("assistant", &text(100 + round, 10)));
    }
}

#[test]
fn a_tool_loop_that_is_rewritten_stays_within_its_chat_s_allowance() {
    let (mut rig, mut history) = (Rig::new(Setup { chat_snapshots: 6, ..hybrid() }), Vec::new());
    for round in 0..6 {
        history.extend(turn("user", &text(round, 20)));
        let mut with_reasoning = history.clone();
        for call in 0..3 {
            reused(&mut rig, &ask(&with_reasoning));
            with_reasoning.extend([turn("assistant", &[THINK, call]), turn("user", &text(50, 20))].concat());
            history.extend([turn("assistant", &[call]), turn("user", &text(50, 20))].concat());
        }
    }
    let (page, state) = (rig.page_bytes, rig.kv_limit / 1000 - rig.page_bytes);
    // The last loop's own replies have not yet been seen to be dropped.
    assert!(rig.record.lock().unwrap().kv_bytes() <= (history.len() / 128 + 8) * page + 7 * state);
}
