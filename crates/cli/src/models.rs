//! `shohin list`, `pull`, `rm` and `ps`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::{DecimalBytes, HumanDuration};
use serde_json::Value;
use shohin_catalog::{Capability, Offer};
use shohin_hub::{PUBLISHED, RepoSpec, Role};
use shohin_runtime::{Room, Runtime};

use crate::device_args::DeviceArgs;
use crate::model_args::SourceArgs;
use crate::server_address::ServerAddress;
use crate::{model_name, table};

/// A model that stays loaded for longer than this has no limit at all.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(clap::Args)]
pub struct ListArgs {
    /// List the models in this folder too
    #[arg(long, value_name = "DIR", env = "LLAMA_ARG_MODELS_DIR", hide_env = true)]
    models_dir: Option<PathBuf>,
    /// List the Bonsai models that can be downloaded by a short name
    #[arg(long, conflicts_with = "models_dir")]
    published: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
pub struct PullArgs {
    /// A short name from `shohin list --published`, OWNER/REPO[:TAG], or a hub address
    #[arg(value_name = "MODEL", conflicts_with_all = ["model", "hf_repo"])]
    name: Option<String>,
    /// Leave out the model's vision projector
    #[arg(long)]
    no_mmproj: bool,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// Names from `shohin list`, or those that they were downloaded by
    #[arg(value_name = "MODEL", required = true)]
    names: Vec<String>,
}

/// Checks that the `path` that was given for `flag` is a folder, and follows any links in it.
pub fn existing_folder(flag: &str, path: &Path) -> Result<PathBuf> {
    let folder = path.canonicalize().ok().filter(|folder| folder.is_dir());
    folder.with_context(|| format!("{flag}: there is no folder {}", path.display()))
}

pub fn list(args: ListArgs) -> Result<()> {
    let folder = args.models_dir.map(|path| existing_folder("--models-dir", &path)).transpose()?;
    let mut offers = if args.published { Vec::new() } else { model_name::offers(folder) };
    offers.retain(|offer| offer.is_listed());
    if offers.is_empty() {
        let opening = if args.published { "" } else { "There are no models here yet. " };
        log::info!("{opening}`shohin run NAME` downloads one of these, and starts a chat:");
        let row = |model: &shohin_hub::Published| {
            [
                model.name.to_owned(),
                DecimalBytes(1_000_000 * u64::from(model.megabytes)).to_string(),
                model.repo(),
            ]
        };
        return Ok(table::print(["NAME", "SIZE", "REPOSITORY"], PUBLISHED.iter().map(row))?);
    }
    // Opening a model says how it will be read, which is of no interest here.
    log::set_max_level(log::max_level().min(log::LevelFilter::Warn));
    let runtime = Runtime::default();
    let rows = offers.iter().map(|offer| describe(offer, &runtime, &args.device));
    Ok(table::print(["NAME", "PACKING", "SIZE", "CAN DO", "FITS"], rows)?)
}

fn describe(offer: &Offer, runtime: &Runtime, device: &DeviceArgs) -> [String; 5] {
    let size = DecimalBytes(offer.bytes).to_string();
    let facts = match offer.facts() {
        Ok(facts) => facts,
        Err(fault) => {
            log::warn!("{fault}");
            return [offer.name.clone(), "damaged".to_owned(), size, String::new(), String::new()];
        }
    };
    let mut spec = offer.spec.clone();
    device.apply(&mut spec.options);
    let fits = match runtime.open(&spec).and_then(|files| runtime.room_for(&spec, &files)) {
        Ok(Room::Enough | Room::AfterUnloading) => "yes".to_owned(),
        Ok(Room::OnlyOnCpu | Room::OnCpuAfterUnloading) => "on the CPU only".to_owned(),
        Ok(Room::Never(bytes)) => format!("no: it needs {}", DecimalBytes(bytes as u64)),
        Err(error) => format!("no: {error}"),
    };
    let word = |capability: &Capability| {
        if *capability == Capability::Completion { "chat" } else { capability.name() }
    };
    [
        offer.name.clone(),
        facts.packing.clone(),
        size,
        Vec::from_iter(facts.capabilities.iter().map(word)).join(", "),
        fits,
    ]
}

pub fn pull(PullArgs { name, no_mmproj, mut source }: PullArgs) -> Result<()> {
    ensure!(source.model.is_none(), "pull takes a hub name, not a file");
    source.hf_repo = name.or(source.hf_repo);
    let hub = source.hub.open().with_projectors(!no_mmproj);
    let path = match source.hf_repo.as_deref().map(RepoSpec::parse).transpose()? {
        Some(wanted) if wanted.published.is_some() => hub.fetch_with_drafter(&wanted)?,
        _ => source.resolve_as(Role::Model, &hub)?.path,
    };
    Ok(writeln!(io::stdout(), "{}", path.display())?)
}

/// Every name is checked before anything is deleted.
pub fn remove(RemoveArgs { names }: RemoveArgs) -> Result<()> {
    let offers = model_name::offers(None);
    let mut chosen = names
        .iter()
        .map(|name| shohin_catalog::find_to_delete(&offers, name))
        .collect::<Result<Vec<_>, _>>()?;
    chosen.sort_by(|a, b| a.name.cmp(&b.name));
    chosen.dedup_by(|a, b| a.name == b.name);
    for offer in chosen {
        let freed = offer.delete()?;
        log::info!("deleted {}, which freed {}", offer.name, DecimalBytes(freed));
    }
    Ok(())
}

pub fn loaded(server: &ServerAddress) -> Result<()> {
    let answer = server.get("/api/ps")?;
    let row = |model: &Value| {
        let text = |key: &str| model[key].as_str().unwrap_or("unknown").to_owned();
        let left = humantime::parse_rfc3339(&text("expires_at"))
            .map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
        let until = match left {
            Ok(left) if left < FOR_EVER => format!("in {}", HumanDuration(left)),
            _ => "when its memory is needed".to_owned(),
        };
        let size = DecimalBytes(model["size"].as_u64().unwrap_or(0)).to_string();
        [text("name"), size, text("device"), model["context_length"].to_string(), until]
    };
    let models = answer["models"].as_array().into_iter().flatten();
    Ok(table::print(["NAME", "MEMORY", "DEVICE", "CONTEXT", "UNLOADS"], models.map(row))?)
}
