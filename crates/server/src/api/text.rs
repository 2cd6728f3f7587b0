//! The routes that only turn one form of text into another.

use axum::Json;
use serde_json::{Value, json};
use shohin_engine::Token;
use shohin_text::{Specials, unmask};

use super::{chat, prompts};
use crate::body::Body;
use crate::error::Result;
use crate::state::Served;

/// With control tokens spelled out.
fn bytes(served: &Served, tokens: &[Token]) -> Vec<u8> {
    let tokenizer = served.language().tokenizer().ok();
    tokens
        .iter()
        .flat_map(|&token| tokenizer.map_or(&[][..], |tokenizer| tokenizer.spelling(token)))
        .copied()
        .collect()
}

pub fn spell(served: &Served, tokens: &[Token]) -> String {
    String::from_utf8_lossy(&bytes(served, tokens)).into_owned()
}

pub async fn tokenize(served: Served, body: Body) -> Result<Json<Value>> {
    body.read(move |body| {
        let (language, text) = (served.language(), body.get("content").required()?);
        let specials = if body.get("parse_special").optional()? == Some(false) {
            Specials::Literal
        } else {
            Specials::Parse
        };
        let tokens = if body.get("add_special").flag()? {
            language.encode_prompt(text, specials)
        } else {
            language.encode(text, specials)
        }?;
        let with_piece = |&id: &Token| match String::from_utf8(bytes(&served, &[id])) {
            Ok(text) => json!({"id": id, "piece": text}),
            Err(part) => json!({"id": id, "piece": part.as_bytes()}),
        };
        let tokens = if body.get("with_pieces").flag()? {
            tokens.iter().map(with_piece).collect()
        } else {
            json!(tokens)
        };
        Ok(Json(json!({"tokens": tokens})))
    })
    .await
}

pub async fn detokenize(served: Served, body: Body) -> Result<Json<Value>> {
    body.read(move |body| {
        let field = body.get("tokens");
        field.required::<serde::de::IgnoredAny>()?;
        let tokens = field.items()?.map(|item| prompts::token(&served, &item)).collect::<Result<Vec<_>>>()?;
        Ok(Json(json!({"content": spell(&served, &tokens)})))
    })
    .await
}

pub async fn apply_template(served: Served, body: Body) -> Result<Json<Value>> {
    body.read(move |body| {
        let prompt = chat::conversation(&served, body)?.render(&served, body)?;
        Ok(Json(json!({"prompt": unmask(&prompt.masked)})))
    })
    .await
}
