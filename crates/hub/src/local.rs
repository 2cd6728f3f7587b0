//! The models that are on this machine, in the hub's cache or in a folder. They are found by their files' names alone.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use shohin_engine::DrafterKind;
use shohin_formats::SplitName;

use crate::RepoSpec;
use crate::cache::{self, RepoCache, files_under};
use crate::choice::{self, Choice};

/// Deep enough for `OWNER/REPO/FILE`, and shallow enough to end quickly if a home folder is named.
const MAX_DEPTH: usize = 2;
/// The words that mark a file's name as that of a drafter or a projector.
const COMPANION_WORDS: [&str; 5] = ["mtp", "mmproj", "dflash", "dflash2", "dspark"];

/// Files that look like a model.
#[derive(Clone, Debug)]
pub struct LocalModel {
    /// Its file's name without `.gguf`, or else its folder's or its repository's.
    pub name: String,
    /// A longer name, which tells it apart from a model of the same name elsewhere.
    pub full_name: String,
    /// What to load.
    pub path: PathBuf,
    /// Its own files.
    pub files: Vec<PathBuf>,
    /// The drafters beside it that may be its own.
    pub drafters: Vec<PathBuf>,
    /// The vision projectors beside it that are its own, the smallest first.
    pub projectors: Vec<PathBuf>,
    /// Where it is in the hub's cache, if it is there.
    pub snapshot: Option<Snapshot>,
}

/// The cached files of one commit of a repository.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// `OWNER/REPO`.
    pub repo: String,
    pub(crate) folder: PathBuf,
}

/// Every model in the hub's cache. One that several snapshots have is listed once, from the current one if possible.
pub fn models_in_cache() -> Vec<LocalModel> {
    let repo_of =
        |folder: String| RepoSpec::parse(&folder.strip_prefix("models--")?.replacen("--", "/", 1)).ok();
    let snapshots =
        names_in(&cache::root()).into_iter().filter_map(repo_of).flat_map(|RepoSpec { repo, .. }| {
            RepoCache::new(&repo)
                .snapshots()
                .into_iter()
                .map(move |folder| Snapshot { repo: repo.clone(), folder })
        });
    let mut seen = HashSet::new();
    snapshots
        .flat_map(|snapshot| snapshot.models())
        .filter(|model| seen.insert(model.full_name.clone()))
        .collect()
}

/// Every model in `folder` and the folders in it. As in llama-server, one that has such a folder to itself takes its name.
pub fn models_in_folder(folder: &Path) -> Vec<LocalModel> {
    models_below(folder, "", 0)
}

fn models_below(folder: &Path, prefix: &str, depth: usize) -> Vec<LocalModel> {
    let (folders, mut files): (Vec<_>, Vec<_>) =
        names_in(folder).into_iter().partition(|name| folder.join(name).is_dir());
    files.extend(names_in(&folder.join("onnx")).into_iter().map(|name| format!("onnx/{name}")));
    let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
    let mut models = models_among(folder, &files, &folder_name);
    let is_alone = models.len() == 1;
    for model in &mut models {
        model.full_name = format!("{prefix}{}", model.name);
        if is_alone && depth == 1 {
            model.name = folder_name.clone().into_owned();
        }
    }
    for name in folders.iter().filter(|_| depth < MAX_DEPTH) {
        models.extend(models_below(&folder.join(name), &format!("{prefix}{name}/"), depth + 1));
    }
    models
}

impl Snapshot {
    pub(crate) fn models(&self) -> Vec<LocalModel> {
        let mut files = files_under(&self.folder);
        files.sort();
        let mut models = models_among(&self.folder, &files, &self.repo);
        for model in &mut models {
            model.full_name = if model.path == self.folder {
                self.repo.clone()
            } else {
                format!("{}:{}", self.repo, model.name)
            };
            model.snapshot = Some(self.clone());
        }
        models
    }
}

impl RepoSpec {
    /// The one of `models` that this names, by the rules that choose a file to download.
    pub fn choose_among<'a>(&self, models: impl Iterator<Item = &'a LocalModel>) -> Option<&'a LocalModel> {
        let within = |model: &LocalModel, file: &Path| {
            let snapshot =
                model.snapshot.as_ref().filter(|snapshot| snapshot.repo.eq_ignore_ascii_case(&self.repo))?;
            Some(file.strip_prefix(&snapshot.folder).ok()?.to_str()?.replace('\\', "/"))
        };
        let owned_files = |model: &'a LocalModel| {
            model.files.iter().filter_map(move |file| Some((within(model, file)?, model)))
        };
        let files = Vec::from_iter(models.flat_map(owned_files));
        let names = Vec::from_iter(files.iter().map(|(name, _)| name.as_str()));
        let choice = choice::choose(&names, &self.preferring_own_drafter()).ok()?;
        files.iter().find(|(name, _)| Some(&name.as_str()) == choice.files().last()).map(|&(_, model)| model)
    }
}

/// The visible entries of a folder, in order.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names
}

/// The models that these `files` of `folder` make up. A checkpoint has no file to be named after.
fn models_among(folder: &Path, files: &[String], checkpoint_name: &str) -> Vec<LocalModel> {
    let files = Vec::from_iter(files.iter().map(String::as_str));
    let models = Vec::from_iter(files.iter().copied().filter(is_model));
    let drafters = files
        .iter()
        .filter(|file| choice::kind_by_name(file).is_some_and(|kind| kind != DrafterKind::Simple));
    let smallest_first = |files: &mut dyn Iterator<Item = &&str>| {
        let mut paths = Vec::from_iter(files.map(|file| folder.join(file)));
        paths.sort_by_cached_key(|path| path.metadata().map(|file| file.len()).ok());
        paths
    };

    let gguf = |&model: &&str| {
        let is_own = |drafter: &&&str| is_named_after(drafter, model) || is_unclaimed(drafter, &models);
        let parts = SplitName::of(model).map_or(vec![model.to_owned()], |part| part.names().collect());
        LocalModel {
            name: stem(model).to_owned(),
            full_name: String::new(),
            path: folder.join(model),
            files: parts.iter().map(|part| folder.join(part)).collect(),
            drafters: smallest_first(&mut drafters.clone().filter(is_own)),
            projectors: smallest_first(&mut projectors_of(model, &files).iter()),
            snapshot: None,
        }
    };
    let checkpoint = |choice: Choice<'_>| LocalModel {
        name: checkpoint_name.to_owned(),
        full_name: String::new(),
        path: folder.to_owned(),
        files: choice.files().iter().map(|file| folder.join(file)).collect(),
        drafters: Vec::new(),
        projectors: Vec::new(),
        snapshot: None,
    };
    models.iter().map(gguf).chain(choice::checkpoint(&files).map(checkpoint)).collect()
}

fn is_model(file: &&str) -> bool {
    choice::kind_by_name(file) == Some(DrafterKind::Simple)
        && SplitName::of(file).is_none_or(|part| part.number == 1)
}

fn is_unclaimed(companion: &str, models: &[&str]) -> bool {
    !models.iter().any(|model| is_named_after(companion, model))
}

/// Those of `files` that are the projectors of `model`.
pub(crate) fn projectors_of<'a>(model: &str, files: &[&'a str]) -> Vec<&'a str> {
    let models = Vec::from_iter(files.iter().copied().filter(is_model));
    // A projector for another model of the same width would load, and mislead. So one that is not named after this model
    // counts only if its name says nothing, and there is no other model.
    let is_one_family = models.iter().all(|other| family(other) == family(model));
    let is_nameless = |projector: &str| family(projector).iter().all(|word| word == "model");
    let is_own =
        |projector: &str| is_named_after(projector, model) || is_one_family && is_nameless(projector);
    files.iter().copied().filter(|file| choice::is_projector(file) && is_own(file)).collect()
}

/// The smallest of the projectors that lie beside a GGUF model and are its own.
pub fn projector_beside(model: &Path) -> Option<PathBuf> {
    let folder = model.parent()?;
    let name = model.file_name()?.to_str().filter(|name| choice::kind_by_name(name).is_some())?;
    let files = names_in(if folder == Path::new("") { Path::new(".") } else { folder });
    let own = projectors_of(name, &Vec::from_iter(files.iter().map(String::as_str)));
    own.into_iter()
        .map(|file| folder.join(file))
        .min_by_key(|path| path.metadata().map(|file| file.len()).ok())
}

/// A GGUF file's name, without its folder, its ending or the number of its part.
fn stem(file: &str) -> &str {
    let name = file.rsplit('/').next().unwrap_or(file);
    SplitName::of(name).map_or(&name[..name.len() - ".gguf".len()], |part| part.stem)
}

/// The words of a file's name that say which model it is or belongs to: `bonsai`, `8b` for `Bonsai-8B-Q1_0.gguf`,
/// `Bonsai-8B-dspark-Q4_1.gguf` and `mmproj-Bonsai-8B-F16.gguf`.
fn family(file: &str) -> Vec<String> {
    let is_marker = |word: &String| COMPANION_WORDS.contains(&word.as_str());
    let words = stem(file).split(['-', '.']).map(str::to_lowercase).skip_while(is_marker);
    words.take_while(|word| !is_marker(word) && !choice::is_type_tag(word)).collect()
}

fn is_named_after(companion: &str, model: &str) -> bool {
    family(companion) == family(model)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &[&str]) -> Vec<String> {
        let files = Vec::from_iter(files.iter().map(|name| format!("{name}.gguf")));
        let describe = |model: LocalModel| {
            let companions = model.drafters.iter().chain(&model.projectors);
            companions
                .fold(model.name, |text, path| format!("{text} {}", path.file_stem().unwrap().display()))
        };
        models_among(Path::new(""), &files, "").into_iter().map(describe).collect()
    }

    #[test]
    fn companions_go_to_the_models_that_they_are_named_after() {
        assert_eq!(
            found(&[
                "B-8B-Q1_0",
                "B-8B-PQ2_0-MTP-Q8_0",
                "B-8B-dspark-Q4_1",
                "B-9B-Q2_0_g64",
                "mmproj-B-9B-f16",
                "imatrix"
            ]),
            [
                "B-8B-Q1_0 B-8B-dspark-Q4_1",
                "B-8B-PQ2_0-MTP-Q8_0 B-8B-dspark-Q4_1",
                "B-9B-Q2_0_g64 mmproj-B-9B-f16"
            ]
        );
    }

    #[test]
    fn an_unnamed_drafter_may_be_anyones_and_an_unnamed_projector_only_one_familys() {
        assert_eq!(found(&["a", "b", "mtp-x", "mmproj-F16"]), ["a mtp-x", "b mtp-x"]);
        assert_eq!(found(&["a-Q4_0", "a-Q8_0", "mmproj-F16"]), ["a-Q4_0 mmproj-F16", "a-Q8_0 mmproj-F16"]);
        assert_eq!(found(&["a-00001-of-00002", "a-00002-of-00002"]), ["a"]);
    }
}
