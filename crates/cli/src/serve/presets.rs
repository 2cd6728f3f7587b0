//! `--models-preset`: llama-server's INI file of flags for each model. The command line beats a model's section, and that
//! beats `[*]`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, Command};
use ini::{Ini, ParseOption, Properties};
use shohin_catalog::Preset;
use shohin_runtime::ModelSpec;

use super::catalog::ModelSettings;
use crate::{Cli, flags, text_input};

/// Keys that llama-server's router takes for itself, and drops from a preset.
const SERVER_KEYS: [&str; 4] = ["host", "port", "alias", "stop-timeout"];

#[derive(Default)]
pub struct Presets {
    /// The settings of a model that has no section.
    common: Option<ModelSettings>,
    sections: Vec<Section>,
}

struct Section {
    name: String,
    settings: ModelSettings,
    loads_at_start: bool,
    hides_cached: bool,
}

/// What some sections say, the later ones last.
#[derive(Clone, Default)]
struct Keys {
    /// Each flag's long name, with its value. A switch that is off is left out.
    flags: Vec<(String, Option<String>)>,
    loads_at_start: bool,
    hides_cached: bool,
}

impl Presets {
    pub fn read(path: &Path) -> Result<Self> {
        let command_line = Vec::from_iter(std::env::args_os().skip(1));
        Self::parse(&text_input::read(path)?, &command_line).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, command_line: &[OsString]) -> Result<Self> {
        // A backslash is part of a path on Windows, and a quote part of JSON.
        let file = Ini::load_from_str_opt(
            text,
            ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() },
        )
        .context("each line must be a [SECTION], a comment, or KEY = VALUE; a switch is KEY = true")?;
        let command = flags::of_server::<ModelSettings>();
        let mut common = Keys::default();
        for keys in file.section_all(None::<&str>).chain(file.section_all(Some("*"))) {
            common.add(&command, keys).context("[*]")?;
        }
        let mut sections: Vec<Section> = Vec::new();
        for name in file.sections().flatten().filter(|&name| name != "*") {
            let mut keys = common.clone();
            let added = file.section_all(Some(name)).try_for_each(|section| keys.add(&command, section));
            let settings =
                added.and_then(|()| keys.settings(command_line)).with_context(|| format!("[{name}]"))?;
            sections.retain(|section| section.name != name);
            sections.push(Section {
                name: name.to_owned(),
                settings,
                loads_at_start: keys.loads_at_start,
                hides_cached: keys.hides_cached,
            });
        }
        Ok(Self { common: Some(common.settings(command_line).context("[*]")?), sections })
    }

    pub fn saves_any_cache(&self) -> bool {
        let mut all = self.sections.iter().map(|section| &section.settings).chain(&self.common);
        all.any(|settings| settings.engine.cache_dir.is_some())
    }

    /// The settings of a model with no preset, and the presets. What they name on the hub is downloaded now.
    pub fn resolve(self, command_line: &ModelSettings) -> Result<(ModelSpec, Vec<Preset>)> {
        let mut presets = Vec::new();
        for Section { name, settings, loads_at_start, hides_cached } in self.sections {
            let spec = if settings.engine.source().names_model() {
                settings.resolve(None)
            } else {
                settings.template()
            };
            let spec = spec.unwrap_or_else(|error| {
                log::warn!("the preset [{name}] cannot be used: {error:#}");
                // It stays on offer, so that its requests fail rather than reach another model.
                ModelSpec::new(
                    PathBuf::from(format!("[{name}], whose fault is in the log")),
                    Default::default(),
                )
            });
            presets.push(Preset { spec: ModelSpec { name, ..spec }, loads_at_start, hides_cached });
        }
        Ok((self.common.as_ref().unwrap_or(command_line).template()?, presets))
    }
}

impl Keys {
    fn add(&mut self, command: &Command, section: &Properties) -> Result<()> {
        for (key, value) in section.iter() {
            let is_on = || match value.to_lowercase().as_str() {
                "true" | "on" | "yes" | "1" | "enabled" | "" => Ok(true),
                "false" | "off" | "no" | "0" | "disabled" => Ok(false),
                _ => Err(anyhow!("{key} is {value:?}; expected true or false")),
            };
            let name = key.trim_start_matches('-').replace('_', "-");
            let find = |name: &str| {
                let is_named = |arg: &&Arg| {
                    flags::is_called(arg, name) || arg.get_env().is_some_and(|variable| variable == key)
                };
                command
                    .get_arguments()
                    .find(is_named)
                    .and_then(|arg| Some((arg.get_long()?.to_owned(), arg.get_action().takes_values())))
            };
            match (name.as_str(), find(&name)) {
                ("load-on-startup", _) => self.loads_at_start = is_on()?,
                ("dedup-cache-models", _) => self.hides_cached = is_on()?,
                (_, Some((flag, true))) => self.flags.push((flag, Some(unquoted(value).to_owned()))),
                (_, Some((flag, false))) => {
                    self.flags.retain(|(other, _)| *other != flag);
                    let switch = if is_on()? {
                        Some(flag)
                    } else {
                        find(&format!("no-{name}")).map(|(opposite, _)| opposite)
                    };
                    self.flags.extend(switch.map(|switch| (switch, None)));
                }
                ("version", None) => {}
                // Dropping it would leave open a server that its owner takes to be closed.
                ("api-key", None) => bail!("a preset cannot have {key}; give --api-key on the command line"),
                (name, None) if SERVER_KEYS.contains(&name) => log::warn!("{key} has no effect in a preset"),
                (_, None) => bail!("{key} is not a flag that a model can have; see `shohin serve --help`"),
            }
        }
        Ok(())
    }

    /// These flags with the command line's after them, since the last of a repeated flag wins.
    fn settings(&self, command_line: &[OsString]) -> Result<ModelSettings> {
        let own = self.flags.iter().map(|(flag, value)| match value {
            Some(value) => format!("--{flag}={value}"),
            None => format!("--{flag}"),
        });
        let mut given = command_line.to_vec();
        if let Some(index) = given.iter().position(|word| word == "serve") {
            given.remove(index);
        }
        let words =
            ["shohin", "serve"].map(String::from).into_iter().chain(own).map(OsString::from).chain(given);
        let first_line = |error: clap::Error| {
            anyhow!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
        };
        match flags::parse::<Cli>(words).map_err(first_line)?.command {
            Some(crate::Command::Serve(args)) => Ok(args.settings),
            _ => unreachable!("the words start with `serve`"),
        }
    }
}

fn unquoted(value: &str) -> &str {
    value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value)
}
