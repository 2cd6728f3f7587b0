//! `--device auto`. Devices give slightly different logits, so the choice is saved and reused.

use std::fmt;

use shohin_backend::Error;
use shohin_cpu::Cpu;
use shohin_gpu::{Adapter, Api, Gpu, time_sample};

use super::cache::{Choice, DeviceCache};
use super::{Result, open_checked};

/// A GPU that shares the host's memory has no more bandwidth than the CPU, and the sample leaves out attention and most
/// of a step's launches. So a narrow win on the sample may be a loss on a model.
const SHARED_MEMORY_MARGIN: f64 = 1.2;

/// A GPU's speed over the CPU's, on a sample of layers.
#[derive(Clone, Copy)]
pub struct SpeedComparison {
    decoding: f64,
    prefill: f64,
    shares_memory: bool,
}

impl SpeedComparison {
    /// Times both devices. The CPU gets its default threads, since the saved choice outlives this run's `-t`.
    pub fn run(gpu: &Gpu) -> Result<Self> {
        let on_cpu = time_sample(&mut Cpu::new(None, shohin_platform::default_threads())?)?;
        let on_gpu = time_sample(&mut gpu.sibling())?;
        Ok(Self {
            decoding: on_cpu.decoding.div_duration_f64(on_gpu.decoding),
            prefill: on_cpu.prefill.div_duration_f64(on_gpu.prefill),
            shares_memory: gpu.shares_memory(),
        })
    }

    fn is_gpu_faster(self) -> bool {
        self.decoding.min(self.prefill) > if self.shares_memory { SHARED_MEMORY_MARGIN } else { 1.0 }
    }
}

impl fmt::Display for SpeedComparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.2} times the CPU's speed in decoding and {:.2} in prefill",
            self.decoding, self.prefill
        )?;
        if self.shares_memory {
            write!(f, " (it shares the CPU's memory, so it needs {SHARED_MEMORY_MARGIN})")?;
        }
        Ok(())
    }
}

pub fn choose(threads: usize) -> Option<Gpu> {
    let adapters = candidates();
    if adapters.is_empty() {
        return None;
    }
    let still_holds =
        |choice: &Choice| choice.only_for.as_ref().is_none_or(|before| *before == software(&adapters));
    let choice = DeviceCache::read()
        .choices
        .remove(&key(&adapters))
        .filter(still_holds)
        .unwrap_or_else(|| decide(&adapters, threads));
    let Some(adapter) = adapters.iter().find(|adapter| Some(adapter.id()) == choice.gpu) else {
        log::warn!("the CPU is used, since {}; `shohin doctor` chooses again", choice.reason);
        return None;
    };
    open_checked(adapter, threads)
        .inspect_err(|error| log::warn!("cannot use {adapter}, so the CPU is used: {error}"))
        .ok()
}

/// Replaces the saved choice, and returns a description of the new one.
pub fn choose_again(threads: usize) -> String {
    let adapters = candidates();
    if adapters.is_empty() {
        return "the CPU, since there is no GPU".to_owned();
    }
    let Choice { gpu, reason, .. } = decide(&adapters, threads);
    format!("{}, since {reason}", gpu.as_deref().unwrap_or("the CPU"))
}

pub fn candidates() -> Vec<Adapter> {
    Adapter::all(&Api::ALL).into_iter().filter(|adapter| !adapter.is_software).collect()
}

fn key(adapters: &[Adapter]) -> String {
    Vec::from_iter(adapters.iter().map(Adapter::to_string)).join(", ")
}

fn software(adapters: &[Adapter]) -> String {
    Vec::from_iter(adapters.iter().map(|adapter| adapter.driver.as_str()).chain([env!("CARGO_PKG_VERSION")]))
        .join(", ")
}

fn decide(adapters: &[Adapter], threads: usize) -> Choice {
    let comparison = |adapter| SpeedComparison::run(&open_checked(adapter, threads)?);
    let (choice, is_cacheable) = first_faster_gpu(
        adapters.iter().map(|adapter| (adapter.id(), comparison(adapter))),
        &software(adapters),
    );
    if is_cacheable {
        DeviceCache::update(|cache| _ = cache.choices.insert(key(adapters), choice.clone()));
    }
    choice
}

/// Chooses the first GPU that beats the CPU, and returns whether the choice may be saved. If a GPU failed its check,
/// the choice holds only for this `software`. If one was full or busy, the choice is not saved.
fn first_faster_gpu(
    comparisons: impl Iterator<Item = (String, Result<SpeedComparison>)>,
    software: &str,
) -> (Choice, bool) {
    let mut reasons = Vec::new();
    let mut only_for = None;
    let mut is_cacheable = true;
    for (id, comparison) in comparisons {
        match comparison {
            Ok(comparison) if comparison.is_gpu_faster() => {
                let reason = format!("it has {comparison}");
                return (Choice { gpu: Some(id), reason, only_for }, is_cacheable);
            }
            Ok(comparison) => reasons.push(format!("{id} has only {comparison}")),
            Err(error) => {
                log::warn!("cannot use {id}: {error}");
                is_cacheable &= matches!(error, Error::Unavailable(_));
                only_for = Some(software.to_owned());
                reasons.push(format!("{id} failed ({error})"));
            }
        }
    }
    (Choice { gpu: None, reason: reasons.join(" and "), only_for }, is_cacheable)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chosen GPU, whether the choice survives a driver update, and whether it is saved at all.
    fn winner(speed_ups: Vec<Result<f64>>) -> (Option<String>, bool, bool) {
        let evenly = |ratio| SpeedComparison { decoding: ratio, prefill: ratio, shares_memory: false };
        let comparisons = speed_ups.into_iter().map(|ratio| ratio.map(evenly));
        let (choice, is_cacheable) =
            first_faster_gpu((0..).map(|index| format!("GPU{index}")).zip(comparisons), "1");
        (choice.gpu, choice.only_for.is_none(), is_cacheable)
    }

    #[test]
    fn a_gpu_must_win_at_both_tasks_and_clearly_if_it_shares_memory() {
        let wins = |decoding, prefill, shares_memory| {
            SpeedComparison { decoding, prefill, shares_memory }.is_gpu_faster()
        };
        assert!(wins(1.1, 1.1, false) && wins(1.3, 4.0, true));
        assert!(!wins(3.0, 0.9, false) && !wins(0.9, 3.0, false) && !wins(1.1, 4.0, true));
    }

    #[test]
    fn the_first_gpu_that_works_and_beats_the_cpu_is_taken() {
        let failed = || Err(Error::Unavailable("its bits differ".to_owned()));
        assert_eq!(winner(vec![Ok(0.5), Ok(3.0), failed()]), (Some("GPU1".to_owned()), true, true));
        assert_eq!(winner(vec![failed(), Ok(3.0), Ok(9.0)]), (Some("GPU1".to_owned()), false, true));
        assert_eq!(winner(vec![Ok(0.9)]), (None, true, true));
        assert_eq!(winner(vec![Err(Error::OutOfMemory(1))]), (None, false, false));
        assert_eq!(winner(vec![Err(Error::Lost("it is busy".to_owned()))]), (None, false, false));
    }
}
