//! Images, through every API and on the command line.

use std::io::{Cursor, Write};
use std::net::TcpListener;

use base64::prelude::*;
use image::{DynamicImage, ImageFormat, RgbImage, RgbaImage};
use serde_json::{Value, json};
use shohin_testkit::{Random, TinyModel};

use crate::mock_hub::MockHub;
use crate::support::*;

const QUESTION: &str = "What is it?";

fn sandbox() -> Sandbox {
    let tiny = TinyModel::narrow().hybrid();
    let sandbox = Sandbox::with_model(&tiny.gguf_for_images());
    sandbox.write("mmproj-model-Q8_0.gguf", tiny.projector().to_bytes());
    sandbox
}

/// It becomes 5 by 3 tokens.
fn noise(seed: u64) -> RgbImage {
    let mut random = Random::new(seed);
    RgbImage::from_fn(41, 25, |_, _| [(); 3].map(|()| random.below(256) as u8).into())
}

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Vec::new();
    image.into().write_to(Cursor::new(&mut bytes), format).unwrap();
    bytes
}

pub fn png(seed: u64) -> Vec<u8> {
    file(noise(seed), ImageFormat::Png)
}

pub fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes))
}

fn parts(url: &str) -> Value {
    json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}])
}

fn chat(url: &str) -> Value {
    json!({"messages": [{"role": "user", "content": parts(url)}], "max_tokens": 8, "temperature": 0, "logprobs": true})
}

/// The answer with its probabilities, which differ for any other pixels.
pub fn answer(server: &Client, url: &str) -> Value {
    server.post("/v1/chat/completions", &chat(url))["choices"][0].take()
}

#[track_caller]
fn assert_refused(server: &Client, url: &str, words: &str) {
    let (status, text) = server.call("/v1/chat/completions", Some(&chat(url).to_string()));
    assert!(
        status == 400 && text.contains("messages[0].content[0]") && text.contains(words),
        "{status} {text}"
    );
}

#[test]
fn every_api_and_run_see_the_same_image() {
    let sandbox = sandbox();
    let server = sandbox.serve("-m model.gguf");
    let (url, bare) = (data_url(&png(1)), BASE64_STANDARD.encode(png(1)));
    let first = server.post("/v1/chat/completions", &chat(&url));
    let (expected, tokens) = (&first["choices"][0]["message"]["content"], &first["usage"]["prompt_tokens"]);
    assert_ne!(first["choices"][0], answer(&server, &data_url(&png(2))));
    assert_eq!(server.get("/props")["modalities"]["vision"], true);

    let content =
        json!([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]);
    let response = server.post(
        "/v1/responses",
        &json!({"input": [{"role": "user", "content": content}], "max_output_tokens": 8, "temperature": 0}),
    );
    assert_eq!(
        (&response["output"][0]["content"][0]["text"], &response["usage"]["input_tokens"]),
        (expected, tokens)
    );

    let content = json!([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": bare}}, {"type": "text", "text": QUESTION}]);
    let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0});
    assert_eq!(&server.post("/v1/messages", &body)["content"][0]["text"], expected);
    assert_eq!(&server.post("/v1/messages/count_tokens", &body)["input_tokens"], tokens);

    let ollama = json!({"stream": false, "options": {"num_predict": 8, "temperature": 0}});
    let messages = json!({"messages": [{"role": "user", "content": QUESTION, "images": [bare]}]});
    assert_eq!(&server.post("/api/chat", &with(&ollama, messages))["message"]["content"], expected);
    assert_eq!(
        &server.post("/api/generate", &with(&ollama, json!({"prompt": QUESTION, "images": [bare]})))["response"],
        expected
    );

    sandbox.write("a.png", png(1));
    let printed =
        sandbox.succeed(&format!("run model.gguf --image a.png -n 8 --temp 0 -o json '{QUESTION}'")).stdout;
    let printed: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!((&printed["content"], &printed["usage"]["prompt_tokens"]), (expected, tokens));
}

#[test]
fn a_tools_image_is_read_and_a_damaged_one_never_ends_the_chat() {
    let sandbox = sandbox();
    let server = sandbox.serve("-m model.gguf -c 2000");
    let read = |route: &str, body: Value| {
        server.post(
            route,
            &with(&body, json!({"max_tokens": 1, "temperature": 0, "logprobs": true, "stream": false})),
        )
    };
    let question = json!({"role": "user", "content": "?"});
    let tokens = |bytes: &[u8]| {
        let (url, bare) = (data_url(bytes), BASE64_STANDARD.encode(bytes));
        let image = json!({"type": "image", "source": {"type": "base64", "data": bare}});
        let result = json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]});
        let output = json!({"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": url}]});
        [
            read("/v1/chat/completions", json!({"messages": [question, {"role": "tool", "content": parts(&url)}]}))["usage"]["prompt_tokens"].take(),
            read("/v1/responses", json!({"input": [question, output]}))["usage"]["input_tokens"].take(),
            read("/v1/messages/count_tokens", json!({"messages": [question, result]}))["input_tokens"].take(),
            read("/api/chat", json!({"messages": [question, {"role": "tool", "images": [bare]}], "options": {"num_predict": 1}}))["prompt_eval_count"].take(),
        ]
        .map(|count| count.as_u64().unwrap())
    };
    let [small, large] = [png(1), file(RgbImage::new(80, 80), ImageFormat::Png)].map(|bytes| tokens(&bytes));
    assert_eq!(large, small.map(|count| count + 100 - 15));
    assert_ne!(tokens(&png(1)[..200]), small);

    let old = json!({"messages": [{"role": "user", "content": parts("data:image/png;base64,AAAA")}, {"role": "assistant", "content": "!"}, question]});
    assert!(
        server.post("/apply-template", &old)["prompt"]
            .as_str()
            .unwrap()
            .contains("[image left out: the image is not a PNG")
    );
}

#[test]
fn the_form_of_a_file_makes_no_difference() {
    let sandbox = sandbox();
    let server = sandbox.serve("-m model.gguf");
    let expected = answer(&server, &data_url(&png(1)));
    let wide = file(DynamicImage::from(noise(1)).into_rgba16(), ImageFormat::Png);
    let wrapped = BASE64_STANDARD_NO_PAD
        .encode(png(1))
        .as_bytes()
        .chunks(76)
        .map(|line| str::from_utf8(line).unwrap())
        .collect::<Vec<_>>()
        .join("\r\n");
    for url in [data_url(&wide), data_url(&file(noise(1), ImageFormat::WebP)), wrapped] {
        assert_eq!(answer(&server, &url), expected);
    }
    let white =
        answer(&server, &data_url(&file(RgbImage::from_pixel(30, 30, [255; 3].into()), ImageFormat::Png)));
    for format in [ImageFormat::Png, ImageFormat::Gif] {
        assert_eq!(answer(&server, &data_url(&file(RgbaImage::new(30, 30), format))), white);
    }
}

#[test]
fn a_bad_image_is_refused_with_its_cause() {
    let sandbox = sandbox();
    let server = sandbox.serve("-m model.gguf");
    let mut huge = file(RgbImage::new(1, 1), ImageFormat::Gif);
    huge[6..10].fill(0xff);
    assert_refused(&server, &data_url(&huge), "65535 by 65535 pixels");
    assert_refused(&server, &data_url(&png(1)[..200]), "cannot be decoded");
    let jpeg = file(noise(1), ImageFormat::Jpeg);
    assert_refused(&server, &data_url(&jpeg[..jpeg.len() * 2 / 3]), "cut short");
    // Phones put a video after the image.
    assert_eq!(
        answer(&server, &data_url(&[&jpeg, &b"\xff\xda more"[..]].concat())),
        answer(&server, &data_url(&jpeg))
    );
    assert_refused(&server, &data_url(b"%PDF-1.7"), "not a PNG, JPEG, WebP or GIF");
    assert_refused(&server, "data:image/png;base64,!!", "not valid base64");
    assert_refused(&sandbox.serve("-m model.gguf --no-mmproj"), &data_url(&png(1)), "vision projector");

    sandbox.write("other.gguf", TinyModel::new(shohin_formats::BlockType::Q2_0).projector().to_bytes());
    sandbox.assert_refused("run -m model.gguf --mmproj other.gguf -p a", &["other.gguf", "rows of 256"]);
    sandbox.assert_refused("run -m model.gguf --mmproj model.gguf -p a", &["not a vision projector"]);
    sandbox.assert_refused("run -m model.gguf --image none.png -p a", &["none.png"]);
    sandbox.assert_refused("run -m model.gguf --image other.gguf -p a", &["other.gguf", "not a PNG"]);
    sandbox
        .assert_refused("run -m model.gguf --image-min-tokens 9 --image-max-tokens 4 -p a", &["from 9 to 4"]);
}

#[test]
fn the_flags_bound_an_images_tokens_and_a_spelled_placeholder_stays_text() {
    let sandbox = sandbox();
    let tokens = |flags: &str| {
        let body = json!({"messages": [{"role": "user", "content": [parts(&data_url(&png(1)))[0], {"text": "<|image_pad|>"}]}], "max_tokens": 1});
        sandbox.serve(&format!("-m model.gguf {flags}")).post("/v1/chat/completions", &body)["usage"]["prompt_tokens"].as_i64().unwrap()
    };
    let text = tokens("") - 15;
    assert_eq!(
        [tokens("--image-max-tokens 6") - text, tokens("--image-min-tokens 60 --no-mmproj-offload") - text],
        [3, 70]
    );
}

#[test]
fn the_hub_gives_the_smaller_projector_with_its_model_unless_told_not_to() {
    let tiny = TinyModel::narrow().hybrid();
    let files = [
        ("Tree-PQ2_0.gguf", tiny.gguf_for_images().to_bytes()),
        ("Tree-mmproj-BF16.gguf", tiny.projector().to_bytes().repeat(2)),
        ("Tree-mmproj-Q8_0.gguf", tiny.projector().to_bytes()),
    ];
    let hub = MockHub::start("owner/Tree", files.map(|(name, bytes)| (name.to_owned(), bytes)).into());
    let mut sandbox = Sandbox::new();
    sandbox.use_hub(hub.url());
    sandbox.succeed("pull owner/Tree --no-mmproj");
    assert_eq!(hub.state().downloads.len(), 1);

    let expected = answer(&self::sandbox().serve("-m model.gguf"), &data_url(&png(1)));
    assert_eq!(answer(&sandbox.serve("-hf owner/Tree"), &data_url(&png(1))), expected);
    assert_eq!(hub.state().downloads.len(), 2);
    assert_eq!(answer(&sandbox.serve("-hf owner/Tree --offline"), &data_url(&png(1))), expected);
}

#[test]
fn files_and_addresses_need_a_flag() {
    let sandbox = sandbox();
    sandbox.write("media/a.png", png(1));
    sandbox.write("secret.png", png(2));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());

    let closed = sandbox.serve("-m model.gguf");
    assert_refused(&closed, "file://media/a.png", "--media-path");
    assert_refused(&closed, &format!("{origin}/a.png"), "--media-origin");

    let open = sandbox.serve(&format!("-m model.gguf --media-path media --media-origin {origin}"));
    let expected = answer(&open, &data_url(&png(1)));
    assert_eq!(answer(&open, "file://a.png"), expected);
    for outside in ["../secret.png".to_owned(), sandbox.path("secret.png").display().to_string()] {
        assert_refused(&open, &format!("file://{outside}"), "there is no file");
    }
    // The refused request above did not connect, or it would have taken the first of these answers.
    let site = std::thread::spawn(move || {
        for status in ["200 OK", "302 Found\r\nLocation: /b.png"] {
            let mut socket = listener.accept().unwrap().0;
            read_until(&mut std::io::BufReader::new(&socket), "GET /a.png");
            write!(
                socket,
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                png(1).len()
            )
            .unwrap();
            socket.write_all(&png(1)).unwrap();
        }
    });
    assert_eq!(answer(&open, &format!("{origin}/a.png")), expected);
    assert_refused(&open, &format!("{origin}/a.png"), "HTTP 302");
    site.join().unwrap();
}
