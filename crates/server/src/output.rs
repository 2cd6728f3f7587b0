//! Writing answers as JSON, within the memory that requests may hold.
//!
//! A tree of JSON values takes some thirty times the memory of its text. So the lists that can be long, of tokens and
//! their probabilities, are never built: they are serialised from the engine's own data. For the same reason, events are not
//! written by `axum::response::sse`, whose buffer cannot be charged for as it grows.

use std::io::{self, Write};
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};

use crate::connections::{Connection, Lease};
use crate::error::{ApiError, Result};

/// Text is charged for in pieces of this size, and so the shortest is free.
const PIECE_BYTES: usize = 64 << 10;

/// A list that is serialised straight from an iterator.
pub struct List<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Text on its way to a client. It holds its memory until it has been sent.
pub struct Output {
    bytes: Vec<u8>,
    lease: Lease,
    /// The error that made it stop taking text.
    refusal: Option<ApiError>,
}

impl Output {
    pub fn new(connection: &Arc<Connection>) -> Self {
        Self { bytes: Vec::new(), lease: connection.lease("its answer"), refusal: None }
    }

    /// Adds a server-sent event.
    pub fn event(&mut self, data: &impl Serialize) {
        self.text("data: ");
        self.json(data);
        self.text("\n\n");
    }

    /// Adds a line of JSON.
    pub fn line(&mut self, data: &impl Serialize) {
        self.json(data);
        self.text("\n");
    }

    pub fn named_event(&mut self, name: &str, data: &impl Serialize) {
        self.text(&format!("event: {name}\n"));
        self.event(data);
    }

    /// Adds text as it is. Any failure is kept for [`finish`](Self::finish).
    pub fn text(&mut self, text: &str) {
        let _ = self.write_all(text.as_bytes());
    }

    /// All the text, unless there was no room for it.
    pub fn finish(mut self) -> Result<Bytes> {
        self.refusal.take().map_or_else(|| Ok(Bytes::from_owner(self)), Err)
    }

    fn json(&mut self, value: &impl Serialize) {
        if let Err(error) = serde_json::to_writer(&mut *self, value) {
            self.refusal.get_or_insert_with(|| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error));
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let pieces = (self.bytes.len() + bytes.len()) / PIECE_BYTES;
        if self.refusal.is_none() && pieces > self.bytes.len() / PIECE_BYTES {
            self.refusal = self.lease.grow_to(pieces * PIECE_BYTES).err();
        }
        if self.refusal.is_some() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRef<[u8]> for Output {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A whole answer. It may be large, so this is not for the server's thread.
pub fn json_response(connection: &Arc<Connection>, answer: &impl Serialize) -> Result<Response> {
    let mut output = Output::new(connection);
    output.json(answer);
    Ok(([(header::CONTENT_TYPE, "application/json")], output.finish()?).into_response())
}
