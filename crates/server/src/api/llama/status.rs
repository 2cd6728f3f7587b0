//! The routes that describe the server.

use std::sync::atomic::Ordering;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use shohin_catalog::Status;
use shohin_hub::PUBLISHED;

use crate::api::shared::report;
use crate::caller::{Caller, Context};
use crate::error::{ApiError, Result};
use crate::guard;
use crate::monitor::Slot;

pub async fn health(caller: Caller) -> Result<Json<Value>> {
    caller.app.catalog()?.residency.check_health()?;
    Ok(Json(json!({"status": "ok"})))
}

pub async fn props(caller: Caller) -> Result<Json<Value>> {
    let (app, name) = (caller.app.clone(), caller.parameter("model"));
    let catalog = app.catalog()?;
    let mut props = if name.is_none() && catalog.default_model().is_none() {
        json!({"role": "router", "default_generation_settings": {"n_ctx": 0, "params": {}}})
    } else {
        let offer = caller.find(name.as_deref()).await?;
        let mut props = model_props(&caller.with_idle_model(&offer).await?);
        props["is_sleeping"] = (catalog.residency.status(&offer) != Status::Loaded).into();
        props
    };
    props["build_info"] = report::BUILD.into();
    props["models_autoload"] = app.config.autoloads.into();
    props["can_download"] = guard::check_may_change_disk(&app).is_ok().into();
    let published = PUBLISHED.iter().map(|model| json!({"name": model.name, "megabytes": model.megabytes}));
    props["published_models"] = published.collect();
    props["webui_settings"] = app.config.page_settings.clone().into();
    Ok(Json(props))
}

fn model_props(context: &Context) -> Value {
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
    json!({
        "default_generation_settings": {"n_ctx": engine.window(), "params": report::describe_settings(context.model.usual_defaults())},
        "total_slots": engine.capacity().parallel,
        "model_path": context.model.path.display().to_string(),
        "model_alias": context.model.name,
        "chat_template": template.map(|template| &template.source),
        "chat_template_caps": capabilities,
        "modalities": {"vision": context.model.processor.reads_images(), "audio": false},
        "bos_token": context.vocabulary().bos_text,
        "eos_token": context.vocabulary().eos_text,
    })
}

pub async fn slots(caller: Caller) -> Result<Json<Value>> {
    if caller.app.config.hides_slots {
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, "/slots is turned off by --no-slots"));
    }
    let offer = caller.find(caller.parameter("model").as_deref()).await?;
    let context = caller.with_idle_model(&offer).await?;
    let engine = context.engine();
    let speculative = engine.speculates() && context.model.defaults.direct.drafts.max_tokens > 0;
    let scope = context.caller.scope(None);
    let unused = Slot::default();
    let slots = context.caller.app.monitor.slots();
    let mut slots = Vec::from_iter(slots.iter().filter(|slot| slot.model == context.model.name));
    // All models share the monitor's slots, so more of them may remember this one than it can have busy.
    while slots.len() > engine.capacity().parallel
        && let Some(idle) = slots.iter().position(|slot| !slot.is_busy)
    {
        slots.remove(idle);
    }
    let describe = |id: usize| {
        // A request with another key, or with a salt, does not show, not even as busy.
        let own = slots.get(id).copied().filter(|slot| slot.scope == scope);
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

/// The figures are for all models together.
pub async fn metrics(Caller { app, .. }: Caller) -> Result<impl IntoResponse> {
    let dropped_lines = app.config.dropped_log_lines.load(Ordering::Relaxed);
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], app.monitor.encode(app.catalog()?.residency.steps(), dropped_lines)))
}
