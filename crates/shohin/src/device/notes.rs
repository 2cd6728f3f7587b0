//! What is remembered of this machine's GPUs. If the file is lost, it is all found out again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use shohin_backend::Backend;
use shohin_gpu::{Gpu, Paths, Report};

const FILE: &str = "devices.json";

pub fn folder() -> PathBuf {
    shohin_platform::cache_home().join("shohin")
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// By a device's arithmetic, as it is before the check.
    verdicts: BTreeMap<String, Verdict>,
    /// By the list of GPUs that there was to choose from.
    pub choices: BTreeMap<String, Choice>,
}

/// Of a self-check that was passed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    kernels_by_rows: bool,
    tensor_cores: bool,
    replays: bool,
    pub losses: Vec<String>,
}

/// What `auto` takes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Choice {
    /// Its id. With none, it is the CPU.
    pub gpu: Option<String>,
    pub reason: String,
    /// The drivers and the build, if a failure had a part in it.
    pub only_for: Option<String>,
}

impl From<&Report> for Verdict {
    fn from(report: &Report) -> Self {
        let Paths { kernels_by_rows, tensor_cores, replays } = report.paths;
        let losses = report.findings.iter().filter(|finding| finding.is_loss);
        Self {
            kernels_by_rows,
            tensor_cores,
            replays,
            losses: losses.map(|loss| format!("{}: {}", loss.subject, loss.outcome)).collect(),
        }
    }
}

impl Verdict {
    pub fn paths(&self) -> Paths {
        Paths {
            kernels_by_rows: self.kernels_by_rows,
            tensor_cores: self.tensor_cores,
            replays: self.replays,
        }
    }
}

impl Notes {
    pub fn read() -> Self {
        fs::read(folder().join(FILE))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }

    pub fn update(change: impl FnOnce(&mut Self)) {
        let mut notes = Self::read();
        change(&mut notes);
        if let Err(error) = notes.write() {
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

    pub fn verdict(&self, unchecked: &Gpu) -> Option<Verdict> {
        self.verdicts.get(&unchecked.arithmetic()).cloned()
    }

    pub fn set_verdict(&mut self, identity: String, verdict: Option<Verdict>) {
        match verdict {
            Some(verdict) => self.verdicts.insert(identity, verdict),
            None => self.verdicts.remove(&identity),
        };
    }
}
