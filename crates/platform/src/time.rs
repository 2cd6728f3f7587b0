//! The time of day.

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
