//! Finding the models to offer, and giving each its name and its settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use shohin_hub::{Hub, LocalModel, Published, Snapshot, models_in_cache, models_in_folder};
use shohin_runtime::{ByThinking, ModelSpec, files};

use crate::facts::Fault;
use crate::{Error, Facts, Result, names};

/// Where a server's models come from.
pub struct Sources {
    /// The model that answers to a name that matches nothing.
    pub default: Option<ModelSpec>,
    /// A folder of models. The hub's cache is always searched too.
    pub folder: Option<PathBuf>,
    /// The settings of a model that has no preset. Its path and its name are not used.
    pub template: ModelSpec,
    /// Settings for particular models.
    pub presets: Vec<Preset>,
    /// What downloads are made with.
    pub hub: Hub,
}

/// The settings for a model of one name.
pub struct Preset {
    /// That name, and those settings. With an empty path, they are for the model that was found under the name.
    pub spec: ModelSpec,
    /// Whether the model is loaded when the server starts.
    pub loads_at_start: bool,
    /// Whether its file is left out of the listing of the hub's cache.
    pub hides_cached: bool,
}

/// A model that a request may name.
pub struct Offer {
    /// The name under which it is listed.
    pub name: String,
    /// What stays the same from one scan to the next, even if its name has to change.
    pub(crate) key: String,
    /// How to load it.
    pub spec: ModelSpec,
    /// Its files, if it was found by a scan.
    pub local: Option<LocalModel>,
    /// The size of its own files.
    pub bytes: u64,
    /// When its files last changed.
    pub modified: SystemTime,
    /// A hash in hexadecimal that changes whenever its files do. It is not made from their contents.
    pub digest: String,
    /// Whether it answers to a name that matches nothing.
    pub is_default: bool,
    pub(crate) loads_at_start: bool,
    facts: Arc<std::result::Result<Facts, Fault>>,
}

/// An offer whose header has not been read yet.
pub(crate) struct Candidate {
    pub spec: ModelSpec,
    pub local: Option<LocalModel>,
    pub is_default: bool,
    loads_at_start: bool,
}

impl Offer {
    pub(crate) fn of_spec(spec: ModelSpec) -> Self {
        Self::new(Candidate { spec, local: None, is_default: true, loads_at_start: false }, &[])
    }

    /// Its header is read only if it is not among the `known`.
    fn new(Candidate { spec, local, is_default, loads_at_start }: Candidate, known: &[Arc<Self>]) -> Self {
        let key = if local.is_some() || is_default { format!("{:?}", spec.path) } else { spec.name.clone() };
        let digest = String::from_iter(
            Sha256::digest(files::version(&spec.path)).iter().map(|byte| format!("{byte:02x}")),
        );
        let is_same = |offer: &&Arc<Self>| {
            offer.key == key && offer.digest == digest && offer.spec.spare_projector == spec.spare_projector
        };
        let same = known.iter().find(is_same);
        let parts = local.as_ref().map_or_else(|| files::parts(&spec.path), |local| local.files.clone());
        let parts = Vec::from_iter(parts.iter().filter_map(|part| part.metadata().ok()));
        Self {
            name: spec.name.clone(),
            key,
            bytes: parts.iter().map(|part| part.len()).sum(),
            modified: parts
                .iter()
                .filter_map(|part| part.modified().ok())
                .fold(SystemTime::UNIX_EPOCH, SystemTime::max),
            digest,
            facts: same.map_or_else(|| Arc::new(Facts::read(&spec)), |same| same.facts.clone()),
            spec,
            local,
            is_default,
            loads_at_start,
        }
    }

    /// What its header says, or why it cannot be run.
    pub fn facts(&self) -> Result<&Facts> {
        self.facts.as_ref().as_ref().map_err(|fault| Error::Failed(fault.message.clone()))
    }

    /// Whether it is a model of ours, sound or damaged. The hub's cache has other programs' models too.
    pub fn is_listed(&self) -> bool {
        self.facts.as_ref().as_ref().err().is_none_or(|fault| fault.is_damage || self.local.is_none())
    }

    /// Deletes it from the hub's cache, and returns the bytes that were freed.
    pub fn delete(&self) -> Result<u64> {
        let (snapshot, local) = self.deletable()?;
        let freed = snapshot.remove(local).map_err(|error| Error::Failed(error.to_string()))?;
        if models_in_cache().iter().any(|other| other.full_name == local.full_name) {
            log::warn!(
                "an older revision of its repository also has {}; delete it again to remove that",
                self.name
            );
        }
        Ok(freed)
    }

    /// Its place in the hub's cache, or why it must not be deleted.
    pub(crate) fn deletable(&self) -> Result<(&Snapshot, &LocalModel)> {
        let local = self.local.as_ref().filter(|_| self.is_listed());
        let refusal = || {
            format!(
                "{} is not a downloaded model that shohin can run, so it is left alone; delete its files yourself",
                self.name
            )
        };
        local
            .and_then(|local| Some((local.snapshot.as_ref()?, local)))
            .ok_or_else(|| Error::Refused(refusal()))
    }
}

impl Sources {
    /// The offers, in the order in which they get their names. Headers that are `known` are not read again.
    pub fn scan(&self, known: &[Arc<Offer>]) -> Vec<Arc<Offer>> {
        let is_hidden = |model: &LocalModel| {
            self.presets.iter().any(|preset| preset.hides_cached && preset.spec.path == model.path)
        };
        let in_folder = self.folder.as_deref().map(models_in_folder).unwrap_or_default();
        let found =
            in_folder.into_iter().chain(models_in_cache().into_iter().filter(|model| !is_hidden(model)));
        let mut candidates = Vec::from_iter(found.map(|local| {
            let spec = adopt_local_model(self.template.clone(), &local);
            Candidate { spec, local: Some(local), is_default: false, loads_at_start: false }
        }));

        if let Some(default) = &self.default {
            let same = candidates.iter().position(|candidate| candidate.spec.path == default.path);
            let local = same.and_then(|index| candidates.remove(index).local);
            let name = local.as_ref().map_or(&default.name, |local| &local.name).clone();
            let spec = ModelSpec { name, ..default.clone() };
            candidates.insert(0, Candidate { spec, local, is_default: true, loads_at_start: false });
        }
        for Preset { spec, loads_at_start, .. } in self.presets.iter().rev() {
            if spec.path != Path::new("") {
                candidates.insert(
                    0,
                    Candidate {
                        spec: spec.clone(),
                        local: None,
                        is_default: false,
                        loads_at_start: *loads_at_start,
                    },
                );
            } else if let [index] =
                names::matches(&Vec::from_iter(candidates.iter().map(Candidate::naming)), &spec.name)[..]
                && let Candidate { spec: own, local: Some(local), loads_at_start: loads, .. } =
                    &mut candidates[index]
            {
                *own = adopt_local_model(spec.clone(), local);
                *loads = *loads_at_start;
            }
        }
        names::tell_apart(&mut candidates);
        candidates.into_iter().map(|candidate| Arc::new(Offer::new(candidate, known))).collect()
    }

    pub(crate) fn warn_of_unused_presets(&self, offers: &[Arc<Offer>]) {
        for Preset { spec, .. } in &self.presets {
            if let Err(error) = names::find(offers, &spec.name) {
                log::warn!("the preset [{}] has no `model` or `hf-repo`, and {error}", spec.name);
            }
        }
    }
}

impl Candidate {
    fn naming(&self) -> names::Naming<'_> {
        (&self.spec.name, self.local.as_ref())
    }
}

/// Gives `spec` the path and the name of `model`, the drafters beside it and, for a published one, its maker's sampling.
pub fn adopt_local_model(spec: ModelSpec, model: &LocalModel) -> ModelSpec {
    let published = model.snapshot.as_ref().and_then(|snapshot| Published::in_repo(&snapshot.repo));
    let recommended =
        published.map(|model| ByThinking { thinking: model.sampling(true), direct: model.sampling(false) });
    ModelSpec {
        path: model.path.clone(),
        name: model.name.clone(),
        spare_drafters: model.drafters.clone(),
        spare_projector: model.projectors.first().cloned(),
        recommended: recommended.unwrap_or_default(),
        ..spec
    }
}
