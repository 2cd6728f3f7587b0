//! Which of a repository's files are the model.
//!
//! Names have llama.cpp's syntax, but its first-match rule would pick the 16 GB F16 file, a drafter or the wrong
//! packing from Bonsai's repositories. The rules here never take a drafter or projector for a model, prefer a name
//! that ends in the tag, and prefer few bits when there is no tag.

use std::path::{Path, PathBuf};

use shohin_engine::DrafterKind;
use shohin_formats::{ONNX_GRAPHS, SplitName, TOKENIZER_FILES};

use crate::{Error, RepoSpec, Result, Role};

/// The order of preference when no tag is given. Files with none of these tags come next, and unquantised ones last.
const PREFERRED_TAGS: [&str; 11] =
    ["pq2_0", "q2_0_g64", "q2_g64", "q2_0", "ptq1_0", "q1_0", "tq2_0", "tq1_0", "q4_k_m", "q8_0", "q4_0"];
const UNQUANTISED_TAGS: [&str; 3] = ["f16", "bf16", "f32"];
/// The files that go with a tokenizer.
pub const TOKENIZER_SETTINGS: [&str; 2] = ["tokenizer_config.json", "chat_template.jinja"];
const CHECKPOINT_SETTINGS: [&str; 8] = [
    "generation_config.json",
    "hadamard_packing.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "chat_template.json",
    "1_Pooling/config.json",
    "modules.json",
    "sentence_bert_config.json",
];
const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_config.json"];

#[derive(Debug, PartialEq, Eq)]
pub enum Choice<'a> {
    /// All the parts of a GGUF model, in order.
    Gguf(Vec<&'a str>),
    /// The files of a folder. The one that marks the folder as complete comes last.
    Folder(Vec<&'a str>),
}

impl<'a> Choice<'a> {
    pub fn files(&self) -> &[&'a str] {
        let (Self::Gguf(files) | Self::Folder(files)) = self;
        files
    }

    /// What to load, once the files are in `snapshot`.
    pub fn path_in(&self, snapshot: &Path) -> PathBuf {
        match self {
            Self::Gguf(parts) => snapshot.join(parts[0]),
            Self::Folder(_) => snapshot.to_owned(),
        }
    }
}

pub fn choose<'a>(paths: &[&'a str], wanted: &RepoSpec) -> Result<Choice<'a>> {
    let lacks = |what: &str| Error::NoSuchFile(format!("{} holds no {what}; check the name", wanted.repo));
    match wanted.role {
        Role::Tokenizer if present(paths, &TOKENIZER_FILES).is_empty() => {
            Err(lacks("tokenizer.json or tokenizer.model"))
        }
        Role::Tokenizer => {
            Ok(Choice::Folder(present(paths, &[&TOKENIZER_SETTINGS[..], &TOKENIZER_FILES].concat())))
        }
        Role::Adapter if present(paths, &ADAPTER_FILES) == ADAPTER_FILES => {
            Ok(Choice::Folder(present(paths, &ADAPTER_FILES)))
        }
        Role::Adapter => Err(lacks("PEFT adapter in safetensors")),
        _ => choose_model(paths, wanted),
    }
}

fn choose_model<'a>(paths: &[&'a str], wanted: &RepoSpec) -> Result<Choice<'a>> {
    let models = candidates(paths, wanted)?;
    // Ties go to the shortest name, which has the fewest extras, such as an MTP block.
    let best = |rank: &dyn Fn(&str) -> Option<usize>| {
        let ranked = models.iter().filter_map(|&path| Some((rank(path)?, path.len(), path)));
        ranked.min().map(|(.., path)| with_other_parts(paths, path))
    };
    let choice = match (&wanted.file, &wanted.tag) {
        (Some(file), _) => paths.iter().find(|&path| path == file).map(|path| with_other_parts(paths, path)),
        (None, Some(tag)) => best(&|path| tag_match(path, &tag.to_lowercase())),
        (None, None) => best(&|path| Some(preference(path))).or_else(|| checkpoint(paths).map(Ok)),
    };
    choice.unwrap_or_else(|| {
        Err(Error::NoSuchFile(if !models.is_empty() {
            format!("the hub has no model file for {wanted}; choose one of {}", models.join(", "))
        } else if checkpoint(paths).is_some() {
            format!("{} holds safetensors or ONNX, not GGUF files; name it alone, and choose a type with --weight-type", wanted.repo)
        } else {
            format!("{} holds no GGUF, safetensors or low-bit ONNX model; check the name", wanted.repo)
        }))
    })
}

fn with_other_parts<'a>(paths: &[&'a str], path: &'a str) -> Result<Choice<'a>> {
    let Some(part) = SplitName::of(path) else { return Ok(Choice::Gguf(vec![path])) };
    let find = |name: String| {
        paths
            .iter()
            .copied()
            .find(|&path| path == name)
            .ok_or_else(|| Error::NoSuchFile(format!("the part {name} is missing")))
    };
    part.names().map(find).collect::<Result<_>>().map(Choice::Gguf)
}

/// Those of `names` that are in `paths`, in the order of `names`.
fn present<'a>(paths: &[&'a str], names: &[&str]) -> Vec<&'a str> {
    names.iter().filter_map(|name| paths.iter().copied().find(|path| path == name)).collect()
}

/// The GGUF files that could serve in the wanted role.
fn candidates<'a>(paths: &[&'a str], wanted: &RepoSpec) -> Result<Vec<&'a str>> {
    use DrafterKind::{Dflash, Dflash2, Dspark, Mtp, Simple};
    let of_kind =
        |kind| Vec::from_iter(paths.iter().copied().filter(|path| kind_by_name(path) == Some(kind)));
    let first_of =
        |kinds: &[DrafterKind]| kinds.iter().map(|&kind| of_kind(kind)).find(|found| !found.is_empty());
    let like = |kind| if kind == Dflash { first_of(&[Dflash2, Dflash, Dspark]) } else { first_of(&[kind]) };
    Ok(match wanted.role {
        Role::Model | Role::Tokenizer | Role::Adapter => of_kind(Simple),
        Role::ModelWithHead => {
            let has = |path: &str, tag: &str| tag_match(path, &tag.to_lowercase()).is_some();
            let mut with_head = of_kind(Simple);
            with_head.retain(|path| has(path, "mtp") && wanted.tag.as_ref().is_none_or(|tag| has(path, tag)));
            if with_head.is_empty() { of_kind(Simple) } else { with_head }
        }
        Role::Drafter(kind) => kind
            .and_then(like)
            .or_else(|| first_of(&[Mtp, Dspark, Dflash2, Dflash, Simple]))
            .unwrap_or_default(),
        Role::Companion(kind) => like(kind).ok_or_else(|| {
            Error::NoSuchFile(format!("{} holds no {kind}; name one with -md or -hfd", wanted.repo))
        })?,
    })
}

/// Guesses from its name what a file would be as a drafter. An ordinary model is a simple drafter, even if `MTP`
/// later in its name says that it includes an MTP block. `None` for other files.
pub fn kind_by_name(path: &str) -> Option<DrafterKind> {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let words =
        [("dspark", DrafterKind::Dspark), ("dflash2", DrafterKind::Dflash2), ("dflash", DrafterKind::Dflash)];
    if !name.ends_with(".gguf") || ["mmproj", "imatrix", "eagle3"].iter().any(|word| name.contains(word)) {
        None
    } else if name.starts_with("mtp-") {
        Some(DrafterKind::Mtp)
    } else {
        Some(
            words
                .into_iter()
                .find(|(word, _)| name.contains(word))
                .map_or(DrafterKind::Simple, |(_, kind)| kind),
        )
    }
}

/// Whether a file is named as a vision projector.
pub fn is_projector(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    name.ends_with(".gguf") && name.contains("mmproj")
}

/// Whether a lower-case word of a file's name is a type of weights, such as `q4_k_m` or `bf16`.
pub fn is_type_tag(word: &str) -> bool {
    let mut bits = ["q", "iq", "pq", "tq", "ptq"].iter().filter_map(|prefix| word.strip_prefix(prefix));
    UNQUANTISED_TAGS.contains(&word)
        || bits.any(|bits| bits.starts_with(|digit: char| digit.is_ascii_digit()))
}

/// Whether a model's name says that its file includes an MTP block.
pub fn names_mtp_head(path: &Path) -> bool {
    tag_match(&path.file_name().unwrap_or_default().to_string_lossy(), "mtp").is_some()
}

/// Whether the name ends in `tag`. A name that only contains the tag, as `PQ2_0-MTP-Q8_0` contains `PQ2_0`, may hold
/// more than was asked for.
pub fn ends_in(path: &str, tag: &str) -> bool {
    tag_match(path, &tag.to_lowercase()) == Some(0)
}

/// Ranks a match: 0 if the name ends in `tag`, 1 if `tag` is one of its other components.
fn tag_match(path: &str, tag: &str) -> Option<usize> {
    let path =
        SplitName::of(path).map_or(path.to_owned(), |part| format!("{}.gguf", part.stem)).to_lowercase();
    let parts =
        path.match_indices(tag).filter(|&(start, _)| start == 0 || path[..start].ends_with(['-', '.', '/']));
    let rests =
        parts.map(|(start, _)| &path[start + tag.len()..]).filter(|rest| rest.starts_with(['-', '.']));
    rests.map(|rest| usize::from(rest != ".gguf")).min()
}

fn preference(path: &str) -> usize {
    let position = |tags: &[&str]| tags.iter().position(|tag| tag_match(path, tag).is_some());
    position(&PREFERRED_TAGS)
        .unwrap_or_else(|| PREFERRED_TAGS.len() + position(&UNQUANTISED_TAGS).map_or(0, |at| at + 1))
}

pub fn checkpoint<'a>(paths: &[&'a str]) -> Option<Choice<'a>> {
    let is_shard =
        |path: &&str| path.starts_with("model") && path.ends_with(".safetensors") && !path.contains('/');
    let mut weights: Vec<_> = paths.iter().copied().filter(is_shard).collect();
    if weights.is_empty() {
        // External data is named after its graph.
        let graph = ONNX_GRAPHS
            .iter()
            .flat_map(|name| [format!("onnx/{name}"), (*name).to_owned()])
            .find(|graph| paths.contains(&graph.as_str()))?;
        weights.extend(paths.iter().filter(|path| path.starts_with(&graph)));
    }
    let companions =
        present(paths, &[&CHECKPOINT_SETTINGS[..], &TOKENIZER_SETTINGS, &TOKENIZER_FILES].concat());
    paths
        .contains(&"config.json")
        .then(|| Choice::Folder([companions, weights, vec!["config.json"]].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tag that is chosen from a repository with these tags.
    fn chosen(tags: &[&str], name: &str) -> String {
        let paths: Vec<_> = tags.iter().map(|tag| format!("M-{tag}.gguf")).collect();
        match choose(&paths.iter().map(String::as_str).collect::<Vec<_>>(), &RepoSpec::parse(name).unwrap()) {
            Ok(choice) => choice.files()[0].trim_start_matches("M-").trim_end_matches(".gguf").to_owned(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn first_generation_repositories() {
        let tags = ["F16", "PQ2_0", "Q2_0", "Q2_0_g64", "dspark-Q4_1", "mmproj-Q8_0"];
        assert_eq!(chosen(&tags, "o/r"), "PQ2_0");
        assert_eq!(chosen(&tags, "o/r:q2_0"), "Q2_0");
        assert_eq!(chosen(&tags, "o/r:Q2_0_g64"), "Q2_0_g64");
        assert_eq!(chosen(&tags, "o/r:F16"), "F16");
        let refusal = chosen(&tags, "o/r:Q4_1");
        assert!(
            refusal.contains("choose one of M-F16.gguf, M-PQ2_0.gguf") && !refusal.contains("dspark"),
            "{refusal}"
        );
        assert_eq!(chosen(&["F16", "untagged"], "o/r"), "untagged");
    }

    #[test]
    fn second_generation_repositories() {
        let tags = ["DFlash2-Q8_0", "PQ2_0-MTP-Q8_0", "PQ2_0", "PTQ1_0", "Q2_0", "mmproj-BF16"];
        assert_eq!(chosen(&tags, "o/r"), "PQ2_0");
        assert_eq!(chosen(&tags, "o/r:PQ2_0"), "PQ2_0");
        assert_eq!(chosen(&tags, "o/r:PQ2_0-MTP-Q8_0"), "PQ2_0-MTP-Q8_0");
        assert!(chosen(&["DFlash2-Q8_0", "mmproj-BF16"], "o/r").contains("holds no GGUF"));
    }

    #[test]
    fn drafters_are_chosen_by_kind() {
        let paths = [
            "M-PQ2_0.gguf",
            "M-PQ2_0-MTP-Q8_0.gguf",
            "M-dspark-bf16.gguf",
            "M-dspark-Q4_1.gguf",
            "M-DFlash2-Q8_0.gguf",
        ];
        let chosen =
            |paths: &[&str], role| match choose(paths, &RepoSpec { role, ..RepoSpec::parse("o/r").unwrap() })
            {
                Ok(choice) => choice.files()[0].to_owned(),
                Err(error) => error.to_string(),
            };
        assert_eq!(chosen(&paths, Role::Drafter(None)), "M-dspark-Q4_1.gguf");
        assert_eq!(chosen(&paths, Role::Drafter(Some(DrafterKind::Simple))), "M-PQ2_0.gguf");
        assert_eq!(chosen(&paths[..2], Role::Drafter(None)), "M-PQ2_0.gguf");
        assert_eq!(chosen(&paths, Role::Companion(DrafterKind::Dflash)), "M-DFlash2-Q8_0.gguf");
        assert!(chosen(&paths, Role::Companion(DrafterKind::Mtp)).contains("holds no MTP head"));
        assert_eq!(chosen(&paths, Role::ModelWithHead), "M-PQ2_0-MTP-Q8_0.gguf");
    }

    #[test]
    fn safetensors_come_with_their_companions_and_nothing_else() {
        let paths = [
            "README.md",
            "model.safetensors",
            "onnx/model.onnx",
            "config.json",
            "tokenizer.json",
            "vocab.json",
        ];
        let choice = choose(&paths, &RepoSpec::parse("o/r").unwrap()).unwrap();
        assert_eq!(choice.files(), ["tokenizer.json", "model.safetensors", "config.json"]);
        assert!(
            choose(&paths, &RepoSpec::parse("o/r:Q8_0").unwrap())
                .unwrap_err()
                .to_string()
                .contains("--weight-type")
        );
    }
}
