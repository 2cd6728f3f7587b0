//! Compares a new prompt with what the cache has and once had, in order to explain a miss. Only the request's own scope
//! is consulted.

use std::collections::HashSet;

use super::Scheduler;
use super::snapshot_policy::is_in_reply;
use super::task::Task;
use crate::miss::SMALL_MISS;
use crate::{CacheMiss, MissReason, Summary, Token};

/// Text counts as repeated if this many tokens in a row are the same.
const REPEAT_TOKENS: usize = 16;

/// What the cache knew of a prompt when its request started.
#[derive(Default)]
pub struct CacheLookup {
    /// Set if the request does not look in the cache at all.
    bypass: Option<MissReason>,
    /// The leading tokens whose KV was in memory, with or without a snapshot to resume from.
    matched: usize,
    /// The leading tokens that had been cached and were evicted.
    evicted: usize,
    /// The tokens after the divergence that the closest prompt has too.
    repeated: usize,
    /// Whether it continues a known prompt, whose reply it may have rewritten.
    is_follow_up: bool,
}

impl CacheLookup {
    /// The miss so far. It depends on the counts, since the disk or another request may have supplied tokens after the
    /// lookup. `recomputed` is the tokens that were run again after a preemption.
    pub fn miss(&self, summary: &Summary, recomputed: usize) -> Option<CacheMiss> {
        let &Summary { reused_tokens: reused, read_tokens: read, diverged_at, .. } = summary;
        let mut causes = vec![
            (MissReason::Evicted, self.evicted.saturating_sub(reused)),
            (
                MissReason::NoSnapshot { matched: self.matched },
                self.matched.saturating_sub(reused.max(self.evicted)),
            ),
        ];
        if let Some(at) = diverged_at.filter(|&at| reused <= at) {
            causes.push((MissReason::Diverged { at }, self.repeated));
        }
        let mut missed = causes.iter().map(|&(_, tokens)| tokens).sum::<usize>().min(read);
        let is_new = !self.is_follow_up && reused + missed <= SMALL_MISS;
        if let Some(reason) = self.bypass.or(is_new.then_some(MissReason::NewPrompt))
            && read > SMALL_MISS
        {
            causes = vec![(reason, read)];
            missed = read;
        }
        causes.push((MissReason::Preempted, recomputed));
        let (reason, _) = causes.into_iter().max_by_key(|&(_, tokens)| tokens)?;
        Some(CacheMiss { tokens: missed + recomputed, reason }).filter(|miss| miss.tokens > SMALL_MISS)
    }
}

impl Scheduler {
    /// Also gives the index at which the prompt diverges from the closest known one.
    pub(super) fn look_up(&self, task: &Task) -> (CacheLookup, Option<usize>) {
        let bypass = [
            (!self.capacity.prefix_caching, MissReason::Disabled),
            (task.scope.is_private(), MissReason::OptedOut),
            (!task.may_reuse, MissReason::PromptOutputs),
        ];
        if let Some((_, reason)) = bypass.into_iter().find(|&(applies, _)| applies) {
            return (CacheLookup { bypass: Some(reason), ..CacheLookup::default() }, None);
        }
        let mut lookup = CacheLookup {
            evicted: self.memory.cache.evictions.longest_prefix(task.reusable_key()),
            ..CacheLookup::default()
        };
        let mut closest: Option<(usize, &[Token])> = None;
        for prefix in self.known_prefixes(task.scope) {
            let common = prefix.key.common_len(task.key());
            lookup.matched =
                lookup.matched.max(common.min(prefix.kv.target.len()).min(task.tokens.len() - 1));
            // Of those that match equally far, the longest is the one whose loss costs most.
            if closest.is_none_or(|(most, tokens)| (common, prefix.key.tokens.len()) > (most, tokens.len())) {
                closest = Some((common, prefix.key.tokens));
            }
        }
        let Some((common, cached)) = closest else { return (lookup, None) };
        self.log_divergence(&task.tokens, cached, common);
        let has_diverged = common < task.tokens.len().min(cached.len());
        lookup.repeated = repeated_tokens(&task.tokens[common.max(lookup.evicted)..], &cached[common..]);
        lookup.is_follow_up =
            common == cached.len() || is_in_reply(&cached[..common], &self.assistant_header);
        (lookup, has_diverged.then_some(common))
    }

    /// Quotes both prompts at the end of their `common` prefix, so it is for the debug log only.
    fn log_divergence(&self, prompt: &[Token], cached: &[Token], common: usize) {
        let [ours, theirs] = [prompt, cached].map(|tokens| match &tokens[common..] {
            [] => "ends".to_owned(),
            rest => format!("has {}", self.vocabulary.quote(&rest[..rest.len().min(8)])),
        });
        log::debug!(
            "a prompt of {} tokens leaves a cached one of {} at token {common}: it {ours} where that {theirs}",
            prompt.len(),
            cached.len()
        );
    }
}

/// About how many tokens of `prompt` occur in `cached` too, at any position.
fn repeated_tokens(mut prompt: &[Token], cached: &[Token]) -> usize {
    let runs: HashSet<_> = cached.as_chunks::<REPEAT_TOKENS>().0.iter().collect();
    let mut repeated = 0;
    while let Some((run, rest)) = prompt.split_first_chunk() {
        if runs.contains(run) {
            repeated += REPEAT_TOKENS;
            prompt = rest;
        } else {
            prompt = &prompt[1..];
        }
    }
    repeated.min(cached.len())
}
