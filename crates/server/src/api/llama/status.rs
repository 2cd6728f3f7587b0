//! The routes that describe the server.

use std::sync::atomic::Ordering;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::api::shared::report;
use crate::error::{ApiError, Result};
use crate::monitor::Slot;
use crate::state::Context;

pub async fn health(context: Context) -> Result<Json<Value>> {
    context.engine().check_health()?;
    Ok(Json(json!({"status": "ok"})))
}

/// The one model answers to any name.
pub async fn model(context: Context) -> Json<Value> {
    let info = context.engine().info();
    let meta = json!({
        "n_ctx": context.engine().window(),
        "n_ctx_train": info.config.trained_context,
        "n_vocab": info.config.vocabulary,
        "n_embd": info.config.width,
        "n_params": info.parameters,
        "size": info.weight_bytes,
    });
    Json(
        json!({"id": context.model.name, "object": "model", "created": context.caller.app.started, "owned_by": "shohin", "meta": meta}),
    )
}

pub async fn models(context: Context) -> Json<Value> {
    let ollama =
        json!({"name": context.model.name, "model": context.model.name, "capabilities": ["completion"]});
    Json(json!({"object": "list", "data": [model(context).await.0], "models": [ollama], "has_more": false}))
}

pub async fn props(context: Context) -> Json<Value> {
    let engine = context.engine();
    let template = context.model.processor.template().ok();
    let capabilities = template.map(|template| {
        json!({
            "supports_tools": true,
            "supports_tool_calls": true,
            "supports_parallel_tool_calls": true,
            "supports_system_role": true,
            "template_has_tools": template.features.call_syntax.is_some(),
            "template_takes_late_system": template.features.takes_late_system,
            "reasoning_efforts": template.features.efforts,
        })
    });
    Json(json!({
        "default_generation_settings": {"n_ctx": engine.window(), "params": report::describe_settings(&context.model.defaults)},
        "total_slots": engine.capacity().parallel,
        "model_path": context.model.path.display().to_string(),
        "model_alias": context.model.name,
        "chat_template": template.map(|template| &template.source),
        "chat_template_caps": capabilities,
        "modalities": {"vision": false, "audio": false},
        "bos_token": context.vocabulary().bos_text,
        "eos_token": context.vocabulary().eos_text,
        "build_info": report::BUILD,
    }))
}

pub async fn slots(context: Context) -> Result<Json<Value>> {
    if context.config().hides_slots {
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, "/slots is turned off by --no-slots"));
    }
    let engine = context.engine();
    let speculative = engine.speculates() && context.model.defaults.drafts.max_tokens > 0;
    let scope = context.caller.scope(None);
    let unused = Slot::default();
    let slots = context.caller.app.monitor.slots();
    let describe = |id: usize| {
        // A request with another key, or with a salt, does not show, not even as busy.
        let own = slots.get(id).filter(|slot| slot.scope == scope);
        let Slot { is_busy, settings, summary, .. } = own.unwrap_or(&unused);
        let mut slot =
            json!({"id": id, "n_ctx": engine.window(), "is_processing": is_busy, "speculative": speculative});
        if let Some(summary) = summary {
            slot["params"] = settings.clone();
            slot["timings"] = report::timings(summary);
        }
        slot
    };
    Ok(Json((0..engine.capacity().parallel).map(describe).collect()))
}

pub async fn slot_action() -> ApiError {
    ApiError::new(
        StatusCode::NOT_IMPLEMENTED,
        "a slot holds nothing to save, restore or erase: requests share a prefix cache, which --cache-dir saves and restores by itself",
    )
}

pub async fn metrics(context: Context) -> impl IntoResponse {
    let dropped_lines = context.config().dropped_log_lines.load(Ordering::Relaxed);
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    (
        [(header::CONTENT_TYPE, kind)],
        context.caller.app.monitor.encode(context.engine().steps(), dropped_lines),
    )
}
