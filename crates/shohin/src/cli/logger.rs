//! Notices on standard error, a line each.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

struct Logger;

pub fn install(level: LevelFilter) {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(level);
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("shohin")
    }

    fn log(&self, record: &Record<'_>) {
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            // There is nowhere to report that this failed.
            let _ = writeln!(std::io::stderr(), "{label}{}", record.args());
        }
    }

    fn flush(&self) {}
}
