//! `--device auto`. Devices give slightly different logits, so the choice is saved and reused.

use std::time::Duration;

use shohin_backend::Error;
use shohin_cpu::Cpu;
use shohin_gpu::{Adapter, Api, Gpu, time_sample};

use super::cache::{Choice, DeviceCache};
use super::{Result, open_checked};

/// The time that the decoding benchmark takes on a GPU and on the CPU.
pub struct SpeedComparison {
    /// The GPU's time.
    pub gpu: Duration,
    /// The CPU's time.
    pub cpu: Duration,
}

impl SpeedComparison {
    /// Times both devices. The CPU gets its default threads, since the saved choice outlives this run's `-t`.
    pub fn run(gpu: &Gpu) -> Result<Self> {
        let cpu = time_sample(&mut Cpu::new(None, shohin_platform::default_threads())?)?;
        Ok(Self { gpu: time_sample(&mut gpu.sibling())?, cpu })
    }

    fn speed_up(&self) -> f64 {
        self.cpu.as_secs_f64() / self.gpu.as_secs_f64()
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

fn candidates() -> Vec<Adapter> {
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
    let comparison = |adapter| {
        SpeedComparison::run(&open_checked(adapter, threads)?).map(|comparison| comparison.speed_up())
    };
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
    speed_ups: impl Iterator<Item = (String, Result<f64>)>,
    software: &str,
) -> (Choice, bool) {
    let mut reasons = Vec::new();
    let mut only_for = None;
    let mut is_cacheable = true;
    for (id, speed_up) in speed_ups {
        match speed_up {
            Ok(ratio) if ratio > 1.0 => {
                let reason = format!("it has {ratio:.1} times the CPU's speed");
                return (Choice { gpu: Some(id), reason, only_for }, is_cacheable);
            }
            Ok(ratio) => reasons.push(format!("{id} has {ratio:.2} times its speed")),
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
        let (choice, is_cacheable) =
            first_faster_gpu((0..).map(|index| format!("GPU{index}")).zip(speed_ups), "1");
        (choice.gpu, choice.only_for.is_none(), is_cacheable)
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
