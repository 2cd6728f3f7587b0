//! `shohin cache`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use shohin_engine::{CacheFolder, CacheUsage};

#[derive(clap::Args)]
pub struct Args {
    /// What to do
    #[arg(default_value = "list")]
    action: Action,
    /// The folder, as it was given to serve or run
    #[arg(long, value_name = "DIR", env = "LLAMA_ARG_CACHE_DIR")]
    cache_dir: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Show what it holds for each model
    List,
    /// Remove all of that, and nothing else. Servers that are using the folder can go on
    Clear,
}

pub fn main(Args { action, cache_dir }: &Args) -> Result<()> {
    let folder = CacheFolder::at(cache_dir);
    let mut out = io::stdout().lock();
    let path = cache_dir.display();
    if let Action::Clear = action {
        let freed = folder.clear().with_context(|| format!("cannot clear {path}"))?;
        return Ok(writeln!(out, "removed {} from {path}", HumanBytes(freed))?);
    }
    let all = folder.usage().with_context(|| format!("cannot read {path}"))?;
    for (label, &CacheUsage { pages, tokens, snapshots, bytes, used_at }) in &all {
        let snapshots = if snapshots > 0 { format!(" and {snapshots} snapshots") } else { String::new() };
        writeln!(
            out,
            "{}",
            label.as_deref().unwrap_or("damaged, or of another version").replace(char::is_control, " ")
        )?;
        writeln!(
            out,
            "  {} tokens in {pages} pages{snapshots}, {}, last used {} ago",
            HumanCount(tokens as u64),
            HumanBytes(bytes),
            HumanDuration(used_at.elapsed().unwrap_or_default())
        )?;
    }
    Ok(writeln!(out, "{} in {path}", HumanBytes(all.values().map(|usage| usage.bytes).sum()))?)
}
