//! The wall clock, and a timeout.

use std::time::Duration;

/// The time since 1970.
#[cfg(not(target_family = "wasm"))]
pub fn unix_time() -> Duration {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The time since 1970, from the page's clock, which never goes back. The standard library has no clock here.
#[cfg(target_family = "wasm")]
#[expect(unsafe_code, reason = "the page is the driver")]
pub fn unix_time() -> Duration {
    #[link(wasm_import_module = "shohin")]
    unsafe extern "C" {
        safe fn milliseconds() -> f64;
    }
    Duration::try_from_secs_f64(milliseconds() / 1000.0).unwrap_or_default()
}

/// Runs `work` on another thread, and returns `None` if it takes longer than `limit`. The thread is then left
/// running, so use this only where a timeout ends the program. A web page has no threads, so there it has no limit.
pub fn finish_within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    /// The wait is counted in ticks, so that a suspension of the whole process costs only one tick.
    const TICK: Duration = Duration::from_millis(10);
    if cfg!(target_family = "wasm") {
        return Some(work());
    }
    let (sender, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || _ = sender.send(work()));
    (0..limit.as_millis() / TICK.as_millis()).find_map(|_| outcome.recv_timeout(TICK).ok())
}
