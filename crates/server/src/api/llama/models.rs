//! The routes of llama-server's router: listing, loading, downloading and deleting models.

use axum::Json;
use axum::body::Bytes;
use axum::extract::Path;
use axum::response::Response;
use futures_util::stream;
use serde_json::{Value, json};
use shohin_catalog::{Capability, Catalog, Change, DownloadState, Event, Offer, Status};
use tokio::sync::broadcast::error::RecvError;
use tokio::time::timeout;

use crate::api::shared::{capability_names, model_name};
use crate::body::Body;
use crate::caller::Caller;
use crate::error::{ApiError, Result};
use crate::guard::check_may_change_disk;
use crate::respond::{EVENT_STREAM, stream_response};
use crate::state::off_thread;

pub async fn list(caller: Caller) -> Result<Json<Value>> {
    let catalog = caller.app.rescanned_catalog().await?;
    let offers = catalog.offers();
    let listed = || offers.iter().filter(|offer| offer.is_listed());
    let mut data: Vec<_> = listed().map(|offer| entry(&caller, catalog, offer)).collect();
    // OpenAI's clients offer all that they are sent, so only the router's own route has downloads.
    data.extend(catalog.downloads().iter().filter(|_| caller.is_at("/models")).map(|(name, download)| {
        let value = if download.outcome.is_none() { "downloading" } else { "incomplete" };
        json!({"id": name, "object": "model", "owned_by": "shohin", "status": {"value": value, "progress": progress(download)}})
    }));
    let brief = listed().map(
        |offer| json!({"name": offer.name, "model": offer.name, "capabilities": capability_names(offer)}),
    );
    Ok(Json(json!({"object": "list", "data": data, "models": Vec::from_iter(brief), "has_more": false})))
}

pub async fn describe(caller: Caller, Path(name): Path<String>) -> Result<Json<Value>> {
    let offer = caller.find_exactly(Some(&name)).await?;
    Ok(Json(entry(&caller, caller.app.catalog()?, &offer)))
}

fn entry(caller: &Caller, catalog: &Catalog, offer: &Offer) -> Value {
    let loaded = catalog.residency.peek(offer);
    let meta = offer.facts().ok().map(|facts| {
        json!({
            "n_ctx": loaded.as_ref().map_or(facts.context, |model| model.engine().window()),
            "n_ctx_train": facts.config.trained_context,
            "n_vocab": facts.config.vocabulary,
            "n_embd": facts.config.width,
            "n_params": facts.parameters,
            "size": loaded.as_ref().map_or(offer.bytes, |model| model.engine().info().weight_bytes as u64),
        })
    });
    let status = match offer.facts() {
        Err(fault) if loaded.is_none() => Status::Failed(fault.to_string()),
        _ => catalog.residency.status(offer),
    };
    let mut described = json!({"value": status_name(&status)});
    if let Status::Failed(cause) = status {
        described["failed"] = true.into();
        described["error"] = cause.into();
    }
    let sees = offer.facts().is_ok_and(|facts| facts.can(Capability::Vision));
    let inputs = if sees { &["text", "image"][..] } else { &["text"] };
    json!({
        "id": offer.name,
        "object": "model",
        "created": caller.app.started,
        "owned_by": "shohin",
        "status": described,
        "is_default": offer.is_default,
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "capabilities": capability_names(offer),
        "meta": meta,
    })
}

fn status_name(status: &Status) -> &'static str {
    match status {
        Status::Unloaded | Status::Failed(_) => "unloaded",
        Status::Loading => "loading",
        Status::Loaded => "loaded",
        Status::Sleeping => "sleeping",
    }
}

fn progress(download: &DownloadState) -> Value {
    download
        .files
        .iter()
        .map(|file| (file.name.clone(), json!({"done": file.done, "total": file.total})))
        .collect()
}

fn success() -> Json<Value> {
    Json(json!({"success": true}))
}

/// It returns at once. The list and the events say when the model is ready.
pub async fn load(body: Body) -> Result<Json<Value>> {
    let named = body.parse(model_name).await?;
    let offer = named.caller.find_exactly(Some(&named.request)).await?;
    named.caller.app.catalog()?.residency.start_loading(&offer);
    Ok(success())
}

/// Running requests go on to their ends. For a download, this is a pause.
pub async fn unload(body: Body) -> Result<Json<Value>> {
    let named = body.parse(model_name).await?;
    let catalog = named.caller.app.catalog()?;
    if !catalog.pause_download(&named.request) {
        catalog.residency.unload(&*named.caller.find_exactly(Some(&named.request)).await?);
    }
    Ok(success())
}

pub async fn download(caller: Caller, body: Body) -> Result<Json<Value>> {
    check_may_change_disk(&caller.app)?;
    let name = body.parse(model_name).await?.request;
    caller.app.catalog()?.download(&name, true)?;
    Ok(success())
}

pub async fn delete(caller: Caller) -> Result<Json<Value>> {
    check_may_change_disk(&caller.app)?;
    let name = caller.parameter("model").ok_or_else(|| ApiError::required("model"))?;
    off_thread(move || Ok(caller.app.catalog()?.remove(&name)?)).await?;
    Ok(success())
}

pub async fn events(caller: Caller) -> Result<Response> {
    let events = caller.app.catalog()?.subscribe();
    let opening = stream::iter([Bytes::from(": listening\n\n")]);
    let later = stream::unfold((caller, events), |(caller, mut events)| async move {
        let mut shutting_down = caller.app.shutting_down.subscribe();
        let received = tokio::select! {
            _ = shutting_down.wait_for(|ending| *ending) => return None,
            received = timeout(caller.app.config.ping_interval, events.recv()) => received,
        };
        let text = match received {
            Ok(Ok(event)) => format!("data: {}\n\n", describe_event(event)),
            // The listener has missed some, so it should fetch the list again.
            Ok(Err(RecvError::Lagged(_))) => {
                format!("data: {}\n\n", json!({"model": "*", "event": "models_reload"}))
            }
            Ok(Err(RecvError::Closed)) => return None,
            Err(_) => ": keep-alive\n\n".to_owned(),
        };
        Some((Bytes::from(text), (caller, events)))
    });
    Ok(stream_response(EVENT_STREAM, futures_util::StreamExt::chain(opening, later)))
}

fn describe_event(Event { model, change }: Event) -> Value {
    let (event, data) = match change {
        Change::Status(Status::Failed(cause)) => {
            ("model_status", json!({"status": "unloaded", "failed": true, "error": cause}))
        }
        Change::Status(status) => ("model_status", json!({"status": status_name(&status)})),
        Change::Download(download) => match &download.outcome {
            None => ("download_progress", json!({"progress": progress(&download)})),
            Some(Ok(name)) => ("download_finished", json!({"id": name})),
            Some(Err(error)) => ("download_failed", json!({"error": error.to_string()})),
        },
        Change::Removed => ("model_remove", json!({})),
    };
    json!({"model": model, "event": event, "data": data})
}
