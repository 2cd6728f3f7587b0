//! `POST /tokenize`.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};
use shohin_text::Specials;

use crate::body::Body;
use crate::error::Result;
use crate::{App, off_thread};

#[derive(Deserialize)]
struct Fields {
    content: String,
    #[serde(default)]
    add_special: bool,
    parse_special: Option<bool>,
}

pub async fn handle(State(app): State<App>, body: Body) -> Result<Json<Value>> {
    let Fields { content, add_special, parse_special } = body.fields()?;
    let specials = if parse_special == Some(false) { Specials::Literal } else { Specials::Parse };
    let encode = move || {
        let language = app.engine.language();
        Ok(if add_special {
            language.encode_prompt(&content, specials)
        } else {
            language.encode(&content, specials)
        }?)
    };
    Ok(Json(json!({"tokens": off_thread(encode).await?})))
}
