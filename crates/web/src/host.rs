//! What the module exports to JavaScript, and what it imports.

#![expect(unsafe_code, reason = "the page is the driver")]

use std::io;

use serde_json::{Value, json};
use shohin_formats::Source;

#[link(wasm_import_module = "shohin")]
unsafe extern "C" {
    /// Copies the command that was announced.
    fn take_command(out: *mut u8);
    /// Copies part of the model's file. A double holds any offset.
    fn read_file(offset: f64, out: *mut u8, len: usize);
    fn hear(news: *const u8, len: usize);
}

/// Sends the log, and any panic's message, to the page.
#[unsafe(no_mangle)]
extern "C" fn start() {
    if log::set_logger(&Log).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    std::panic::set_hook(Box::new(|panic| tell(&json!({"refusal": panic.to_string()}))));
}

/// Carries out a command of `len` bytes.
#[unsafe(no_mangle)]
extern "C" fn command(len: usize) {
    let mut command = vec![0; len];
    // SAFETY: it writes `len` bytes.
    unsafe { take_command(command.as_mut_ptr()) };
    crate::obey_or_refuse(&command);
}

pub fn tell(news: &Value) {
    let text = news.to_string();
    // SAFETY: it only reads them.
    unsafe { hear(text.as_ptr(), text.len()) };
}

/// The model's file, which stays outside the module's memory.
#[derive(Debug)]
pub struct File {
    pub bytes: u64,
}

impl Source for File {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        if offset.saturating_add(out.len() as u64) > self.bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: it writes only `out`.
        unsafe { read_file(offset as f64, out.as_mut_ptr(), out.len()) };
        Ok(())
    }
}

struct Log;

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        tell(&json!({"warning": record.args().to_string()}));
    }

    fn flush(&self) {}
}
