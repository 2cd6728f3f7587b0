//! The fields that every generating route shares.

use serde_json::{Value, json};
use shohin_engine::{Engine, Overrides, Request, Sampling, Token};
use shohin_text::Format;

use crate::error::Result;
use crate::field::Field;

pub const MAX_TOP_TOKENS: usize = 1000;
pub const MAX_CHOICES: usize = 128;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
/// llama.cpp's further samplers, each with the value that turns it off.
const MISSING_SAMPLERS: [(&str, f64); 5] = [
    ("mirostat", 0.0),
    ("typical_p", 1.0),
    ("dry_multiplier", 0.0),
    ("xtc_probability", 0.0),
    ("dynatemp_range", 0.0),
];
const SAMPLER_ORDER: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];

/// A request for `prompt`, with the server's defaults under the body's settings.
pub fn request(engine: &Engine, body: &Field<'_>, prompt: Vec<Token>) -> Result<Request> {
    refuse_unsupported(body)?;
    let mut request = engine.request(prompt);
    body.get("temperature").within(0.0..=1e30)?;
    body.get("top_k").within(-1..=i64::MAX)?;
    body.get("repeat_last_n").within(-1..=i64::MAX)?;
    body.required::<Overrides>()?.apply(&mut request.sampling);
    keep_listed_samplers(&body.get("samplers"), &mut request.sampling)?;
    request.sampling.fix_seed();

    let limit = body
        .any(&["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"])
        .within(-1..=i64::MAX)?;
    request.max_tokens = limit.and_then(|limit| limit.try_into().ok()).or(request.max_tokens);
    request.stop = stop_strings(&body.any(&["stop", "stop_sequences"]))?.unwrap_or(request.stop);
    let biases = body.get("logit_bias");
    if !biases.is_absent() {
        let fault = || biases.fault(r#"expected {"ID": BIAS} or [[ID, BIAS]], with false for a ban"#);
        request.sampling.logit_bias = logit_bias(biases.value).ok_or_else(fault)?;
    }
    request.ignore_end = body.get("ignore_eos").optional()?.unwrap_or(request.ignore_end);
    request.reuse_prefix = body.get("cache_prompt").optional()?.unwrap_or(request.reuse_prefix);

    // llama-server's spelling has the dot in the key.
    let (nested, drafts) = (body.get("speculative").object()?, &mut request.drafts);
    let limit = |key: &str| {
        Some(body.get(&format!("speculative.{key}")))
            .filter(|flat| !flat.is_absent())
            .unwrap_or_else(|| nested.get(key))
    };
    drafts.max_tokens = limit("n_max").optional()?.unwrap_or(drafts.max_tokens);
    drafts.min_tokens = limit("n_min").optional()?.unwrap_or(drafts.min_tokens);
    drafts.min_confidence = limit("p_min").within(0.0..=1.0)?.unwrap_or(drafts.min_confidence);
    Ok(request)
}

/// The answers wanted for each prompt.
pub fn choices(body: &Field<'_>) -> Result<usize> {
    Ok(body.any(&["n", "n_cmpl"]).within(1..=MAX_CHOICES)?.unwrap_or(1))
}

/// What the content must be, from whichever field says so.
pub fn format(body: &Field<'_>) -> Result<Option<(Format, &'static str)>> {
    let grammar = body.get("grammar").optional::<String>()?.filter(|grammar| !grammar.is_empty());
    let formats = [
        (described(body.get("response_format"))?, "response_format"),
        (described(body.get("text").get("format"))?, "text.format"),
        (described(body.get("output_config").get("format"))?, "output_config.format"),
        // Other APIs have a plain string by this name.
        (
            if body.value["output_format"].is_object() {
                described(body.get("output_format"))?
            } else {
                None
            },
            "output_format",
        ),
        (schema(&body.get("json_schema"))?, "json_schema"),
        (grammar.map(Format::Gbnf), "grammar"),
    ];
    let mut given = formats.into_iter().filter_map(|(format, field)| Some((format?, field)));
    match (given.next(), given.next()) {
        (Some((_, first)), Some((_, second))) => {
            Err(body.get(second).fault(format!("it cannot be used beside {first}")))
        }
        (first, _) => Ok(first),
    }
}

fn described(format: Field<'_>) -> Result<Option<Format>> {
    let format = format.object()?;
    let given = if format.get("json_schema").is_absent() {
        format.get("schema")
    } else {
        format.get("json_schema").object()?.get("schema")
    };
    match format.get("type").optional()? {
        None if format.entries()?.is_empty() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(schema(&given)?.or(Some(Format::Json(json!({"type": "object"}))))),
        Some("json_schema") => schema(&given)?.map(Some).ok_or_else(|| given.fault("this field is required")),
        _ => Err(format.get("type").fault("expected text, json_object or json_schema")),
    }
}

fn schema(field: &Field<'_>) -> Result<Option<Format>> {
    match field.value {
        Value::Null => Ok(None),
        Value::Object(_) | Value::Bool(_) => Ok(Some(Format::Json(field.value.clone()))),
        _ => Err(field.fault("expected a JSON schema")),
    }
}

/// Ignoring these would give an answer that looks right and is not what was asked for.
fn refuse_unsupported(body: &Field<'_>) -> Result<()> {
    let refuse = |key: &str, is_asked: bool| {
        if is_asked { Err(body.get(key).fault("this is not supported; leave it out")) } else { Ok(()) }
    };
    for (key, off) in MISSING_SAMPLERS {
        refuse(key, body.get(key).optional::<f64>()?.is_some_and(|value| value != off))?;
    }
    refuse("top_n_sigma", body.get("top_n_sigma").optional::<f64>()?.is_some_and(|sigmas| sigmas > 0.0))?;
    refuse("post_sampling_probs", body.get("post_sampling_probs").flag()?)?;
    refuse("grammar_lazy", body.get("grammar_lazy").flag()?)?;
    refuse("lora", body.get("lora").items()?.next().is_some())
}

fn keep_listed_samplers(field: &Field<'_>, sampling: &mut Sampling) -> Result<()> {
    let Some(listed) = field.optional::<Vec<&str>>()? else { return Ok(()) };
    if !listed.iter().filter_map(|name| SAMPLER_ORDER.iter().position(|known| known == name)).is_sorted() {
        return Err(field.fault(format!("the order is fixed: {}", SAMPLER_ORDER.join(", "))));
    }
    for name in SAMPLER_ORDER.into_iter().filter(|name| !listed.contains(name)) {
        match name {
            "penalties" => {
                (sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty) =
                    (1.0, 0.0, 0.0)
            }
            "top_k" => sampling.top_k = 0,
            "top_p" => sampling.top_p = 1.0,
            "min_p" => sampling.min_p = 0.0,
            _ => sampling.temperature = 1.0,
        }
    }
    Ok(())
}

fn stop_strings(field: &Field<'_>) -> Result<Option<Vec<String>>> {
    let stops: Option<Vec<String>> =
        if field.value.is_string() { Some(vec![field.required()?]) } else { field.optional()? };
    if stops.as_ref().is_some_and(|stops| {
        stops.len() > MAX_STOP_STRINGS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES)
    }) {
        return Err(
            field.fault(format!("at most {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes can be given"))
        );
    }
    Ok(stops)
}

/// OpenAI's form, or llama-server's.
fn logit_bias(biases: &Value) -> Option<Vec<(Token, f32)>> {
    let bias = |bias: &Value| {
        if bias == false { Some(f32::NEG_INFINITY) } else { bias.as_f64().map(|bias| bias as f32) }
    };
    match biases {
        Value::Object(map) => map.iter().map(|(id, value)| Some((id.parse().ok()?, bias(value)?))).collect(),
        Value::Array(pairs) => {
            pairs.iter().map(|pair| Some((pair[0].as_u64()?.try_into().ok()?, bias(&pair[1])?))).collect()
        }
        _ => None,
    }
}

/// A request's settings, under the names of its fields.
pub fn describe(request: &Request) -> Value {
    let (sampling, count) = (&request.sampling, |count: Option<usize>| {
        count.and_then(|count| i64::try_from(count).ok()).unwrap_or(-1)
    });
    // By way of its shortest spelling, or 0.8 would show as 0.800000011920929.
    let number = |number: f32| number.to_string().parse::<f64>().ok();
    json!({
        "seed": sampling.seed.map_or(-1, u64::cast_signed),
        "temperature": number(sampling.temperature),
        "top_k": sampling.top_k,
        "top_p": number(sampling.top_p),
        "min_p": number(sampling.min_p),
        "repeat_last_n": count(Some(sampling.penalty_window)),
        "repeat_penalty": number(sampling.repeat_penalty),
        "presence_penalty": number(sampling.presence_penalty),
        "frequency_penalty": number(sampling.frequency_penalty),
        "max_tokens": count(request.max_tokens),
        "n_predict": count(request.max_tokens),
        "ignore_eos": request.ignore_end,
        "speculative.n_max": request.drafts.max_tokens,
        "speculative.n_min": request.drafts.min_tokens,
        "speculative.p_min": number(request.drafts.min_confidence),
    })
}
