//! The requests that use stored responses.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value, json};

use crate::caller::Caller;
use crate::connections::Lease;
use crate::error::{ApiError, Result};
use crate::output::json_response;
use crate::response_store::StoredResponse;
use crate::state::off_thread;

/// About how many times its text stored JSON takes, as values and on its way to a prompt.
const EXPANSION: usize = 8;
const NOT_STORED: &str = "is not stored: only a key's recent responses are, until the server stops. \
    Send the whole input, with \"store\": false";

/// Reads what a request refers to, and pays for the memory that that takes.
pub struct History<'a> {
    caller: &'a Caller,
    lease: Lease,
}

impl<'a> History<'a> {
    pub fn new(caller: &'a Caller) -> Self {
        Self { caller, lease: caller.connection.lease("the stored items that it refers to") }
    }

    /// The input and output items of the response `id` and of all before it, oldest first.
    pub fn items_up_to(&mut self, id: &str) -> Result<Vec<Value>> {
        let mut chain = Vec::new();
        let mut next = Some(id.to_owned());
        while let Some(id) = next {
            let missing = || {
                ApiError::field("previous_response_id", format!("{id:.60?} {NOT_STORED}"))
                    .with_code("previous_response_not_found")
            };
            let response = self.caller.stored_responses().get(&id).ok_or_else(missing)?;
            next = response.previous.clone();
            chain.push(response);
        }
        let mut items = Vec::new();
        for response in chain.iter().rev() {
            items.extend(self.read::<Vec<Value>>(&response.input)?);
            for item in &response.output {
                items.push(self.read(item)?);
            }
        }
        Ok(items)
    }

    /// The output item that `item` refers to, or `item` itself if it is no reference.
    pub fn resolve(&mut self, item: Value) -> Result<Value> {
        let is_reference =
            item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { return Ok(item) };
        let find = || {
            let (response, index) = super::split_item_id(id)?;
            self.caller.stored_responses().get(&response)?.output.get(index).cloned()
        };
        self.read(&find().ok_or_else(|| ApiError::field("id", format!("the item {id:.60?} {NOT_STORED}")))?)
    }

    fn read<T: serde::de::DeserializeOwned>(&mut self, json: &str) -> Result<T> {
        self.lease.grow(EXPANSION * json.len())?;
        serde_json::from_str(json).map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
    }
}

/// `GET /v1/responses/{id}`.
pub async fn retrieve(caller: Caller, Path(id): Path<String>) -> Result<Response> {
    let stored = caller.stored_responses().get(&id).ok_or_else(|| not_found(&id))?;
    off_thread(move || {
        let StoredResponse { head, output, .. } = &*stored;
        let mut history = History::new(&caller);
        let mut response: Value = history.read(head)?;
        response["output"] = output.iter().map(|item| history.read::<Value>(item)).collect::<Result<_>>()?;
        json_response(&caller.connection, &response)
    })
    .await
}

/// `DELETE /v1/responses/{id}`.
pub async fn delete(caller: Caller, Path(id): Path<String>) -> Result<Json<Value>> {
    caller.stored_responses().remove(&id).ok_or_else(|| not_found(&id))?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("the response {id:.60?} is not stored"))
}
