//! Saved self-check results and `--device auto` choices. If the file is lost, they are worked out again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use shohin_backend::Backend;
use shohin_gpu::{FastPaths, Gpu, Report};

const FILE: &str = "devices.json";

pub fn folder() -> PathBuf {
    shohin_platform::cache_home().join("shohin")
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceCache {
    /// Self-check results, keyed by the device's `arithmetic()` before any fast path is turned off.
    verdicts: BTreeMap<String, CheckResult>,
    /// The choices of `--device auto`, keyed by the list of GPUs that were present.
    pub choices: BTreeMap<String, Choice>,
}

/// The fast paths that passed a self-check, with a warning in `losses` for each that did not.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckResult {
    kernels_by_rows: bool,
    tensor_cores: bool,
    replays: bool,
    float_sums: bool,
    pub losses: Vec<String>,
}

/// The device that `--device auto` chose.
#[derive(Clone, Serialize, Deserialize)]
pub struct Choice {
    /// The GPU's id, or `None` for the CPU.
    pub gpu: Option<String>,
    pub reason: String,
    /// If a GPU's failure affected the choice: the driver and shohin versions for which the choice holds.
    pub only_for: Option<String>,
}

impl From<&Report> for CheckResult {
    fn from(report: &Report) -> Self {
        let FastPaths { kernels_by_rows, tensor_cores, replays, float_sums } = report.paths;
        let losses = report.findings.iter().filter(|finding| finding.disabled_fast_path);
        Self {
            kernels_by_rows,
            tensor_cores,
            replays,
            float_sums,
            losses: losses.map(|loss| format!("{}: {}", loss.subject, loss.outcome)).collect(),
        }
    }
}

impl CheckResult {
    pub fn paths(&self) -> FastPaths {
        FastPaths {
            kernels_by_rows: self.kernels_by_rows,
            tensor_cores: self.tensor_cores,
            replays: self.replays,
            float_sums: self.float_sums,
        }
    }
}

impl DeviceCache {
    pub fn read() -> Self {
        fs::read(folder().join(FILE))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }

    pub fn update(change: impl FnOnce(&mut Self)) {
        let mut cache = Self::read();
        change(&mut cache);
        if let Err(error) = cache.write() {
            log::warn!(
                "cannot write to {} ({error}), so GPUs will be checked and timed at every start",
                folder().display()
            );
        }
    }

    fn write(&self) -> io::Result<()> {
        shohin_platform::create_private_folder(&folder())?;
        let mut file = tempfile::NamedTempFile::new_in(folder())?;
        serde_json::to_writer_pretty(&mut file, self)?;
        file.persist(folder().join(FILE)).map(drop).map_err(|error| error.error)
    }

    pub fn verdict(&self, unchecked: &Gpu) -> Option<CheckResult> {
        self.verdicts.get(&unchecked.arithmetic()).cloned()
    }

    pub fn set_verdict(&mut self, identity: String, verdict: Option<CheckResult>) {
        match verdict {
            Some(verdict) => self.verdicts.insert(identity, verdict),
            None => self.verdicts.remove(&identity),
        };
    }
}
