//! `shohin tokenizer`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use shohin_engine::Vocabulary;
use shohin_formats::{Metadata, ModelFile, TOKENIZER_FILES, read_tokenizer};
use shohin_hub::{RepoSpec, Role, TOKENIZER_SETTINGS};
use shohin_runtime::{error, files};
use shohin_text::{Specials, Token};

use crate::model_args::{HubArgs, SourceArgs};
use crate::output_file::OutputFile;
use crate::text_input;

const DEFAULT_REPO: &str = "prism-ml/Ternary-Bonsai-1.7B-unpacked";

#[derive(Subcommand)]
pub enum Command {
    /// Print a text's token ids
    Encode {
        /// The text; otherwise that of -f, or of standard input, with every line break as it is
        #[arg(conflicts_with = "file")]
        text: Option<String>,
        /// A file with the text
        #[arg(short, long, value_name = "PATH")]
        file: Option<PathBuf>,
        /// Begin with the token that the model's prompts begin with, if it has one
        #[arg(long)]
        add_special: bool,
        /// Take the spelling of a control token, such as <|im_end|>, as ordinary text
        #[arg(long)]
        no_parse_special: bool,
        #[command(flatten)]
        source: SourceArgs,
    },
    /// Print the text of token ids
    Decode {
        /// With spaces or commas between; otherwise those on standard input
        ids: Vec<String>,
        #[command(flatten)]
        source: SourceArgs,
    },
    /// Describe a tokenizer
    Info(SourceArgs),
    /// Copy a hub repository's tokenizer into a folder, such as the one with a GGUF file that has none
    Download {
        /// The repository
        #[arg(default_value = DEFAULT_REPO)]
        repo: String,
        /// The folder
        #[arg(short, long, value_name = "DIR", default_value = ".")]
        output: PathBuf,
        /// Replace files that are there
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        hub: HubArgs,
    },
}

pub fn main(command: Command) -> Result<()> {
    let mut out = io::stdout().lock();
    match command {
        Command::Encode { text, file, add_special, no_parse_special, source } => {
            let vocabulary = LoadedTokenizer::read(&source)?.vocabulary;
            let text = text
                .map_or_else(|| text_input::read_verbatim(file.as_deref().unwrap_or(Path::new("-"))), Ok)?;
            let specials = if no_parse_special { Specials::Literal } else { Specials::Parse };
            let ids = if add_special {
                vocabulary.encode_prompt(&text, specials)
            } else {
                vocabulary.encode(&text, specials)
            };
            writeln!(out, "{:?}", ids?)?;
        }
        Command::Decode { ids, source } => {
            let loaded = LoadedTokenizer::read(&source)?;
            let text = if ids.is_empty() { text_input::read(Path::new("-"))? } else { ids.join(" ") };
            let words = text
                .split(|char: char| char.is_whitespace() || "[],".contains(char))
                .filter(|word| !word.is_empty());
            let count = loaded.count("tokens");
            let parse = |word: &str| {
                word.parse::<Token>()
                    .ok()
                    .filter(|&id| (id as usize) < count)
                    .with_context(|| format!("{word:.30?} is not the id of one of the {count} tokens"))
            };
            let bytes = loaded.vocabulary.tokenizer()?.decode(&words.map(parse).collect::<Result<Vec<_>>>()?);
            writeln!(out, "{}", String::from_utf8_lossy(&bytes))?;
        }
        Command::Info(source) => LoadedTokenizer::read(&source)?.describe(&mut out)?,
        Command::Download { repo, output, overwrite, hub } => {
            download(&repo, &output, overwrite, &hub, &mut out)?
        }
    }
    Ok(())
}

/// A tokenizer, and the path that it was read from.
struct LoadedTokenizer {
    path: PathBuf,
    keys: Metadata,
    vocabulary: Arc<Vocabulary>,
}

impl LoadedTokenizer {
    /// Finds and reads the tokenizer. A folder is not opened as a model, so its architecture need not be supported.
    fn read(source: &SourceArgs) -> Result<Self> {
        let path = match source.tokenizer()? {
            Some(path) => path,
            None if source.model.is_none() && source.hf_repo.is_some() => {
                source.resolve_as(Role::Tokenizer, &source.hub.open()).or_else(|_| source.resolve())?.path
            }
            None => {
                ensure!(
                    source.model.is_some(),
                    "name a model with -m or -hf, or a tokenizer with --tokenizer"
                );
                source.resolve()?.path
            }
        };
        let loading_error = |error: shohin_engine::Error| error::of_loading(&path, error);
        let is_model = path
            .extension()
            .is_some_and(|end| ["gguf", "onnx", "safetensors"].iter().any(|known| end == *known));
        let keys = if is_model {
            let mut file = ModelFile::open(&path).map_err(|error| loading_error(error.into()))?;
            files::find_tokenizer(&mut file, &path, None)?;
            file.metadata
        } else {
            read_tokenizer(&path, 0).map_err(|error| loading_error(error.into()))?
        };
        let vocabulary = Vocabulary::read(&keys, usize::MAX).map_err(loading_error)?;
        vocabulary.tokenizer()?;
        Ok(Self { path, keys, vocabulary })
    }

    fn count(&self, list: &str) -> usize {
        self.keys
            .get::<Vec<&str>>(&format!("tokenizer.ggml.{list}"))
            .ok()
            .flatten()
            .map_or(0, |list| list.len())
    }

    fn describe(&self, out: &mut impl Write) -> Result<()> {
        let keys = &self.keys;
        let vocabulary = &self.vocabulary;
        let kind = match keys.require("tokenizer.ggml.model")? {
            "gpt2" => format!(
                "byte-level BPE, {} merges, split as {}",
                self.count("merges"),
                keys.require::<&str>("tokenizer.ggml.pre")?
            ),
            "llama" => "SentencePiece BPE".to_owned(),
            _ => "SentencePiece unigram".to_owned(),
        };
        let tokenizer = vocabulary.tokenizer()?;
        let list = |mut tokens: Vec<Token>| {
            tokens.sort_unstable();
            tokens.dedup();
            let named = Vec::from_iter(tokens.into_iter().map(|id| {
                format!("{id} {}", String::from_utf8_lossy(tokenizer.spelling(id)).escape_debug())
            }));
            if named.is_empty() { "none".to_owned() } else { named.join(", ") }
        };
        writeln!(out, "source: {}\nkind: {kind}\ntokens: {}", self.path.display(), self.count("tokens"))?;
        writeln!(out, "opens a prompt: {}", list(vocabulary.bos_token().into_iter().collect()))?;
        writeln!(out, "end an answer: {}", list(vocabulary.end_tokens().to_vec()))?;
        Ok(writeln!(
            out,
            "chat template: {}",
            if keys.has("tokenizer.chat_template") { "its own" } else { "none, so ChatML" }
        )?)
    }
}

fn download(repo: &str, folder: &Path, overwrites: bool, hub: &HubArgs, out: &mut impl Write) -> Result<()> {
    let cached = hub.open().fetch(&RepoSpec { role: Role::Tokenizer, ..RepoSpec::parse(repo)? })?;
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let names =
        TOKENIZER_FILES.into_iter().chain(TOKENIZER_SETTINGS).filter(|name| cached.join(name).is_file());
    // Every output is opened before any is written, so that nothing is copied if one of them exists already.
    for (name, copy) in names
        .map(|name| Ok((name, OutputFile::begin(&folder.join(name), overwrites)?)))
        .collect::<Result<Vec<_>>>()?
    {
        io::copy(&mut std::fs::File::open(cached.join(name))?, &mut copy.file())
            .with_context(|| format!("cannot copy {name}"))?;
        copy.finish()?;
        writeln!(out, "{}", folder.join(name).display())?;
    }
    Ok(())
}
