//! The body of a request, after a byte that chooses its route. The server runs in this process, and may refuse but not fail.

#![no_main]

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::LazyLock;
use std::time::Duration;

use shohin_fuzz::{ROUTES, seeds};
use shohin_testkit::TinyModel;
use ureq::Agent;

static SERVER: LazyLock<(Agent, String)> = LazyLock::new(|| {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let model = TinyModel { layers: 1, ..TinyModel::narrow() }.gguf().temporary();
    let line = format!("shohin serve --device cpu -t 1 -n 2 -c 256 --cache-ram 16 --port {port} -m");
    let words: Vec<_> = line.split(' ').chain(model.to_str()).collect();
    let serve = shohin_cli::parse(&words).unwrap();
    // The server handles the signals, so the fuzzer must exit when the server does.
    std::thread::spawn(|| std::process::exit(serve().map(|()| 0).unwrap()));

    let agent: Agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let url = format!("http://127.0.0.1:{port}");
    while !agent.get(format!("{url}/health")).call().is_ok_and(|response| response.status() == 200) {
        std::thread::sleep(Duration::from_millis(10));
    }
    (agent, url)
});

libfuzzer_sys::fuzz_target!(init: seeds::write_corpus("requests", seeds::requests()), |input: &[u8]| {
    let Some((&which, body)) = input.split_first() else { return };
    match ask(ROUTES[usize::from(which) % ROUTES.len()], body) {
        // The fuzzer's timeout alarm interrupts system calls.
        Err(ureq::Error::Io(error)) if error.kind() == ErrorKind::Interrupted => {}
        outcome => outcome.unwrap(),
    }
});

fn ask(route: &str, body: &[u8]) -> Result<(), ureq::Error> {
    let (agent, url) = &*SERVER;
    let mut response = agent.post(format!("{url}{route}")).send(body)?;
    let text = response.body_mut().with_config().read_to_string()?;
    assert!(!response.status().is_server_error(), "{text}");
    Ok(())
}
