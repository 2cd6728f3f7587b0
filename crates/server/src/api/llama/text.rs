//! The routes that only turn one form of text into another.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shohin_engine::Token;
use shohin_text::{Specials, unmask};

use crate::api::openai::ChatRequest;
use crate::api::shared::report::{spell, spelling};
use crate::api::shared::{prompts, tokenizing};
use crate::body::Body;
use crate::error::Result;
use crate::output::{List, json_response};
use crate::parse::{Int, each, parse};
use crate::respond::parse_endpoint;

#[derive(Deserialize)]
struct TokenizeRequest {
    content: String,
    #[serde(default)]
    add_special: bool,
    parse_special: Option<bool>,
    #[serde(default)]
    with_pieces: bool,
}

/// The answer of `/tokenize`, and the body of `/detokenize`.
#[derive(Deserialize, Serialize)]
struct Tokens<T> {
    tokens: T,
}

#[derive(Serialize)]
struct TokenWithPiece<'a> {
    id: Token,
    piece: Piece<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Piece<'a> {
    Text(&'a str),
    /// Part of a character.
    Bytes(&'a [u8]),
}

pub async fn tokenize(body: Body) -> Result<Response> {
    body.answer(parse, |context, request: TokenizeRequest| {
        let specials = if request.parse_special == Some(false) { Specials::Literal } else { Specials::Parse };
        let mut tokens = Vec::new();
        tokenizing::encode(context, &request.content, specials, &mut tokens)?;
        if request.add_special {
            tokens = context.vocabulary().for_embedding(tokens, None);
        }
        let mut lease = context.connection().lease("its tokens");
        lease.grow(size_of_val(&tokens[..]))?;
        if !request.with_pieces {
            return json_response(context.connection(), &Tokens { tokens });
        }
        let with_pieces = tokens.iter().map(|&id| {
            let bytes = spelling(context.vocabulary(), id);
            TokenWithPiece { id, piece: str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text) }
        });
        json_response(context.connection(), &Tokens { tokens: List(with_pieces) })
    })
    .await
}

pub async fn detokenize(body: Body) -> Result<Response> {
    body.answer(parse, |context, Tokens::<Vec<Int<0>>> { tokens }| {
        let tokens = each("tokens", tokens, |id| prompts::token(context, id))?;
        let mut lease = context.connection().lease("its text");
        lease.grow(
            2 * tokens.iter().map(|&token| spelling(context.vocabulary(), token).len()).sum::<usize>(),
        )?;
        json_response(context.connection(), &json!({"content": spell(context.vocabulary(), &tokens)}))
    })
    .await
}

pub async fn apply_template(body: Body) -> Result<Response> {
    body.answer(parse_endpoint::<ChatRequest>, |context, (request, mut common)| {
        let chat = common.complete_chat(context, request.into_chat(context)?)?;
        let rendered = context.model.processor.render(&chat)?;
        json_response(context.connection(), &json!({"prompt": unmask(&rendered.masked)}))
    })
    .await
}
