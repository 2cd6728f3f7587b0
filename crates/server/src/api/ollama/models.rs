//! Ollama's routes that describe and delete models.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value, json};
use shohin_catalog::{Capability, Facts, Offer, Status};
use shohin_formats::{Metadata, ModelFile, Value as MetadataValue};

use super::timestamp;
use crate::api::shared::report::{BUILD, describe_settings};
use crate::api::shared::{capability_names, model_name};
use crate::body::Body;
use crate::caller::Caller;
use crate::error::{ApiError, Result};
use crate::guard::check_may_change_disk;
use crate::output::json_response;
use crate::state::off_thread;

/// The release of Ollama whose API this follows. Clients compare it with the least that they need.
const API_VERSION: &str = "0.33.0";
/// The expiry that is given for a model that has none.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Longer lists of the metadata, such as the tokens, are shown only on request.
const MAX_BRIEF_ITEMS: usize = 64;
/// About the memory of an item of such a list, as a JSON value.
const ITEM_BYTES: usize = 128;
const SHOWN_SETTINGS: [&str; 6] =
    ["temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty"];

pub async fn version() -> Json<Value> {
    Json(json!({"version": API_VERSION, "build": BUILD}))
}

pub async fn tags(caller: Caller) -> Result<Json<Value>> {
    let offers = caller.app.rescanned_catalog().await?.offers();
    Ok(Json(json!({"models": Vec::from_iter(offers.iter().filter_map(|offer| entry(offer)))})))
}

pub async fn loaded(caller: Caller) -> Result<Json<Value>> {
    let catalog = caller.app.catalog()?;
    let residency = &catalog.residency;
    let describe = |offer: &Offer| {
        let model = residency.peek(offer).filter(|_| residency.status(offer) == Status::Loaded)?;
        let info = model.engine().info();
        let bytes = info.all_weight_bytes() + info.kv_meter.bytes();
        let mut entry = entry(offer)?;
        entry["size"] = bytes.into();
        entry["size_vram"] = if model.is_on_cpu() { 0 } else { bytes }.into();
        entry["context_length"] = model.engine().window().into();
        entry["expires_at"] =
            timestamp(SystemTime::now() + residency.time_left(offer).unwrap_or(FOR_EVER).min(FOR_EVER))
                .into();
        entry["device"] = info.device_name.clone().into();
        Some(entry)
    };
    Ok(Json(json!({"models": Vec::from_iter(catalog.offers().iter().filter_map(|offer| describe(offer)))})))
}

/// `None` for a model that cannot be run.
fn entry(offer: &Offer) -> Option<Value> {
    Some(json!({
        "name": offer.name,
        "model": offer.name,
        "modified_at": timestamp(offer.modified),
        "size": offer.bytes,
        "digest": offer.digest,
        "details": details(offer, offer.facts().ok()?),
        "capabilities": capability_names(offer),
    }))
}

fn details(offer: &Offer, facts: &Facts) -> Value {
    let parameters = facts.parameters as f64;
    let size = if parameters < 1e9 {
        format!("{:.2}M", parameters / 1e6)
    } else {
        format!("{:.1}B", parameters / 1e9)
    };
    let family = &facts.config.architecture;
    json!({
        "parent_model": "",
        "format": if offer.spec.path.is_dir() { "safetensors" } else { "gguf" },
        "family": family,
        "families": [family],
        "parameter_size": size,
        "quantization_level": facts.packing,
    })
}

pub async fn show(body: Body) -> Result<Response> {
    let parsed = body.parse(|caller, body| Ok((body["verbose"] == true, model_name(caller, body)?))).await?;
    let (caller, (is_verbose, name)) = (parsed.caller, parsed.request);
    let offer = caller.find(Some(&name)).await?;
    off_thread(move || {
        let facts = offer.facts()?;
        let context = caller
            .app
            .catalog()?
            .residency
            .peek(&offer)
            .map_or(facts.context, |model| model.engine().window());
        let unreadable =
            |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{}: {error}", offer.name));
        let metadata = ModelFile::open(&offer.spec.path).map_err(unreadable)?.metadata;
        let mut lease = caller.connection.lease("its answer");
        lease.grow(if is_verbose { 3 * ITEM_BYTES * facts.config.vocabulary } else { 0 })?;

        let settings = describe_settings(&facts.defaults);
        let mut parameters = vec![format!("num_ctx {context}")];
        parameters.extend(SHOWN_SETTINGS.map(|name| format!("{name} {}", settings[name])));
        parameters.extend(facts.defaults.stop.iter().map(|stop| format!("stop {}", json!(stop))));
        let modelfile = parameters
            .iter()
            .fold(format!("FROM {}\n", offer.name), |text, line| text + "PARAMETER " + line + "\n");
        // Continue sends a suffix only to a model whose template has this word.
        let hint = if facts.can(Capability::Insert) { "{# This model also takes a .Suffix #}" } else { "" };
        let answer = json!({
            "license": metadata.get::<&str>("general.license").ok().flatten().unwrap_or_default(),
            "modelfile": modelfile,
            "parameters": parameters.join("\n"),
            "template": format!("{hint}{}", facts.template),
            "details": details(&offer, facts),
            "model_info": model_info(&offer, facts, &metadata, context, is_verbose),
            "capabilities": capability_names(&offer),
            "modified_at": timestamp(offer.modified),
        });
        json_response(&caller.connection, &answer)
    })
    .await
}

fn model_info(offer: &Offer, facts: &Facts, metadata: &Metadata, context: usize, is_verbose: bool) -> Value {
    let is_shown = |(key, value): &(&str, &MetadataValue)| {
        let is_long = matches!(value, MetadataValue::Array(items) if items.len() > MAX_BRIEF_ITEMS);
        !["general.name", "tokenizer.chat_template"].contains(key) && (is_verbose || !is_long)
    };
    let mut info: Value =
        metadata.iter().filter(is_shown).map(|(key, value)| (key, to_json(value))).collect();
    info["general.parameter_count"] = facts.parameters.into();
    // Editors show this as the model's name, and one Bonsai calls itself "folded".
    info["general.basename"] = offer.name.clone().into();
    // They also fill this many tokens, and a prompt that is too long is refused here.
    info[format!("{}.context_length", facts.config.architecture)] = context.into();
    info
}

fn to_json(value: &MetadataValue) -> Value {
    match value {
        MetadataValue::Int(number) => (*number).into(),
        MetadataValue::Float(number) => (*number).into(),
        MetadataValue::Bool(flag) => (*flag).into(),
        MetadataValue::String(text) => text.clone().into(),
        MetadataValue::Array(items) => items.iter().map(to_json).collect(),
    }
}

pub async fn delete(caller: Caller, body: Body) -> Result<()> {
    check_may_change_disk(&caller.app)?;
    let name = body.parse(model_name).await?.request;
    off_thread(move || Ok(caller.app.catalog()?.remove(&name)?)).await
}
