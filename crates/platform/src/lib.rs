//! Everything that differs between Linux, macOS, Windows and a web page. No other crate checks which of them it runs
//! on, except to choose its kernels.

#[cfg(target_arch = "x86_64")]
mod amx;
mod cores;
mod files;
#[cfg(target_os = "linux")]
mod numa;
mod pages;
#[cfg(feature = "process")]
mod process;
mod ram;
mod time;

#[cfg(target_arch = "x86_64")]
pub use amx::request_amx;
pub use cores::default_threads;
pub use files::{
    cache_home, create_private_folder, expand_home, file_version, link, ordinary_permissions,
    others_can_write, path_variable, read_at,
};
pub use pages::Pages;
#[cfg(feature = "process")]
pub use process::{limit_stalls, on_interrupt, on_stop, raise_file_limit, told_to_stop};
pub use ram::available_memory;
pub use time::{finish_within, unix_time};
