//! The routes that describe the server.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use shohin_engine::Error;

use super::report;
use crate::error::{ApiError, Result};
use crate::monitor::Slot;
use crate::options;
use crate::state::Served;

pub async fn health(served: Served) -> Result<Json<Value>> {
    if served.engine().is_running() { Ok(Json(json!({"status": "ok"}))) } else { Err(Error::Stopped.into()) }
}

/// The one model answers to any name.
pub async fn model(served: Served) -> Json<Value> {
    let info = served.engine().info();
    let meta = json!({
        "n_ctx": served.engine().window(),
        "n_ctx_train": info.config.trained_context,
        "n_vocab": info.config.vocabulary,
        "n_embd": info.config.width,
        "n_params": info.parameters,
        "size": info.weight_bytes,
    });
    Json(
        json!({"id": served.model.name, "object": "model", "created": served.started, "owned_by": "shohin", "meta": meta}),
    )
}

pub async fn models(served: Served) -> Json<Value> {
    let ollama =
        json!({"name": served.model.name, "model": served.model.name, "capabilities": ["completion"]});
    Json(json!({"object": "list", "data": [model(served).await.0], "models": [ollama], "has_more": false}))
}

pub async fn props(served: Served) -> Json<Value> {
    let (engine, format) = (served.engine(), served.language().chat_format().ok());
    let [bos_token, eos_token] = served.language().edge_spellings();
    let capabilities = format.map(|format| {
        json!({
            "supports_tools": true,
            "supports_tool_calls": true,
            "supports_parallel_tool_calls": true,
            "supports_system_role": true,
            "template_has_tools": format.own_calls.is_some(),
            "template_takes_late_system": format.takes_late_system,
            "reasoning_efforts": format.efforts,
        })
    });
    Json(json!({
        "default_generation_settings": {"n_ctx": engine.window(), "params": options::describe(&engine.request(Vec::new()))},
        "total_slots": engine.capacity().parallel,
        "model_path": served.model.path,
        "model_alias": served.model.name,
        "chat_template": format.map(|format| &format.source),
        "chat_template_caps": capabilities,
        "modalities": {"vision": false, "audio": false},
        "bos_token": bos_token,
        "eos_token": eos_token,
        "build_info": report::BUILD,
    }))
}

pub async fn slots(served: Served) -> Result<Json<Value>> {
    if served.settings.hides_slots {
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, "/slots is turned off by --no-slots"));
    }
    let engine = served.engine();
    let speculative = engine.speculates() && engine.request(Vec::new()).drafts.max_tokens > 0;
    let describe = |(id, Slot { is_busy, settings, summary }): (usize, &Slot)| {
        let mut slot =
            json!({"id": id, "n_ctx": engine.window(), "is_processing": is_busy, "speculative": speculative});
        if let Some(summary) = summary {
            (slot["params"], slot["timings"]) = (settings.clone(), report::timings(summary));
        }
        slot
    };
    Ok(Json(served.monitor.slots().iter().enumerate().map(describe).collect()))
}

pub async fn slot_action() -> ApiError {
    ApiError::new(
        StatusCode::NOT_IMPLEMENTED,
        "a slot holds nothing to save, restore or erase: all requests share one prefix cache, which --cache-dir saves and restores by itself",
    )
}

pub async fn metrics(served: Served) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], served.monitor.encode(served.engine().steps()))
}
