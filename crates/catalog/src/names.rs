//! Which model a name means. A name is only ever compared with those of the offers, and never used as a path.

use std::collections::HashSet;
use std::sync::Arc;

use shohin_hub::{LocalModel, RepoSpec};

use crate::offers::Candidate;
use crate::{Error, Offer, Result};

/// The most names in a message.
const MAX_CHOICES: usize = 40;

/// The name under which a model is listed, and its files, which give it other names.
pub type Naming<'a> = (&'a str, Option<&'a LocalModel>);

/// The offer that `name` means.
pub fn find(offers: &[Arc<Offer>], name: &str) -> Result<Arc<Offer>> {
    let namings = Vec::from_iter(offers.iter().map(|offer| (offer.name.as_str(), offer.local.as_ref())));
    match &matches(&namings, name)[..] {
        [index] => Ok(offers[*index].clone()),
        [] => {
            let can_pull = RepoSpec::parse(name).is_ok();
            let advice = if can_pull { "download it with `shohin pull`, or " } else { "" };
            Err(Error::Unknown(format!("there is no model {name:.200?}; {advice}{}", choices(offers))))
        }
        several => {
            let full_name = |&index: &usize| {
                offers[index].local.as_ref().map_or(&offers[index].name, |local| &local.full_name).clone()
            };
            Err(Error::Refused(format!(
                "{name:.200?} could be any of {}",
                Vec::from_iter(several.iter().map(full_name)).join(", ")
            )))
        }
    }
}

/// As [`find`], but a repository's name is not enough if it has several models: the wrong one must not be deleted.
pub fn find_to_delete(offers: &[Arc<Offer>], name: &str) -> Result<Arc<Offer>> {
    let offer = find(offers, name)?;
    offer.deletable()?;
    let Some(wanted) =
        RepoSpec::parse(name).ok().filter(|wanted| wanted.tag.is_none() && wanted.file.is_none())
    else {
        return Ok(offer);
    };
    let is_in_repo =
        |offer: &&Arc<Offer>| offer.is_listed() && wanted.choose_among(offer.local.iter()).is_some();
    match &Vec::from_iter(offers.iter().filter(is_in_repo).map(|offer| offer.name.as_str()))[..] {
        several @ [_, _, ..] => {
            Err(Error::Refused(format!("{name:.200?} could be any of {}", several.join(", "))))
        }
        _ => Ok(offer),
    }
}

/// The indices of the models that `name` fits best.
pub fn matches(models: &[Naming<'_>], name: &str) -> Vec<usize> {
    let plain = name.trim().trim_end_matches(":latest").trim_end_matches(".gguf");
    let has_other_name = |local: &LocalModel| {
        let file_name = local.full_name.rsplit([':', '/']).next().unwrap_or_default();
        [&local.name, &local.full_name, file_name].iter().any(|other| other.eq_ignore_ascii_case(plain))
    };
    let on_hub = RepoSpec::parse(name)
        .ok()
        .and_then(|wanted| wanted.choose_among(models.iter().filter_map(|model| model.1)));
    let tests: [&dyn Fn(Naming<'_>) -> bool; 5] = [
        &|(own, _)| own == name,
        &|(own, _)| own == plain,
        &|(own, _)| own.eq_ignore_ascii_case(plain),
        &|(_, local)| local.is_some_and(has_other_name),
        &|(_, local)| local.zip(on_hub).is_some_and(|(local, wanted)| local.path == wanted.path),
    ];
    let passing = |test: &dyn Fn(Naming<'_>) -> bool| {
        Vec::from_iter((0..models.len()).filter(|&index| test(models[index])))
    };
    tests.into_iter().map(passing).find(|found| !found.is_empty()).unwrap_or_default()
}

/// Lengthens names that would be the same. A preset or the default model keeps its name, and so does a model in the user's
/// folder against one in the hub's cache. Among equals none does, so that a name never comes to mean another model.
pub fn tell_apart(candidates: &mut [Candidate]) {
    let rank = |candidate: &Candidate| match &candidate.local {
        Some(local) if !candidate.is_default => 1 + usize::from(local.snapshot.is_some()),
        _ => 0,
    };
    let claims =
        Vec::from_iter(candidates.iter().map(|candidate| (candidate.spec.name.clone(), rank(candidate))));
    let mut taken = HashSet::new();
    for (candidate, (name, own_rank)) in candidates.iter_mut().zip(&claims) {
        let rivals = claims.iter().filter(|(other, rank)| other == name && rank <= own_rank).count() - 1;
        if let Some(local) = candidate.local.as_ref().filter(|_| rivals > 0) {
            candidate.spec.name.clone_from(&local.full_name);
        }
        while !taken.insert(candidate.spec.name.clone()) {
            candidate.spec.name.insert_str(0, "./");
        }
    }
}

/// The end of a message that lists the names to choose from.
pub fn choices(offers: &[Arc<Offer>]) -> String {
    let names =
        Vec::from_iter(offers.iter().filter(|offer| offer.facts().is_ok()).map(|offer| offer.name.as_str()));
    match names.len() {
        0 => "see `shohin list`, which has none yet".to_owned(),
        count if count > MAX_CHOICES => {
            format!("choose one of {} and {} more", names[..MAX_CHOICES].join(", "), count - MAX_CHOICES)
        }
        _ => format!("choose one of {}", names.join(", ")),
    }
}
