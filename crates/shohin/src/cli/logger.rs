//! Notices on standard error, a line each.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};

struct Logger;

static COPY: OnceLock<File> = OnceLock::new();

pub fn copy_to(path: &Path) -> Result<()> {
    let file = File::options()
        .append(true)
        .create(true)
        .open(path)
        .with_context(|| format!("cannot write the log to {}", path.display()))?;
    COPY.get_or_init(|| file);
    Ok(())
}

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
            let line = format!("{label}{}\n", record.args());
            // There is nowhere to report that these failed.
            let _ = std::io::stderr().write_all(line.as_bytes());
            let _ = COPY.get().map(|mut file| file.write_all(line.as_bytes()));
        }
    }

    fn flush(&self) {}
}
