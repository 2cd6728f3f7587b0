//! The models of one runtime share its threads and its memory.

use shohin_engine::{Error, Generation};
use shohin_runtime::{Device, LoadedModel, ModelSpec, Options, Runtime};
use shohin_testkit::TinyModel;

fn answer(model: &LoadedModel) -> shohin_chat::Result<usize> {
    let generation = Generation { max_tokens: Some(5), ignore_end: true, ..Generation::default() };
    let mut stream = model.answer(model.processor.text("x", None)?, generation)?;
    while stream.next_parts(std::time::Duration::MAX).transpose()?.is_some() {}
    Ok(stream.answer.tokens.len())
}

#[test]
fn two_models_have_one_pool_and_one_budget_and_each_unloads_alone() {
    let path = TinyModel::narrow().gguf().temporary();
    let mut options = Options::default();
    options.device = Device::Cpu;
    options.threads = Some(4);
    let runtime = Runtime::default();
    let [first, second] =
        [(); 2].map(|()| runtime.load(&ModelSpec::new(path.to_path_buf(), options.clone())).unwrap());

    let budget = &second.engine().capacity().budget;
    assert_eq!(answer(&first).unwrap(), 5);
    assert!(budget.used() > 0);
    if cfg!(target_os = "linux") {
        let names =
            std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("comm"));
        let workers = names
            .filter(|name| std::fs::read_to_string(name).is_ok_and(|name| name.starts_with("shohin-cpu")));
        assert!(workers.count() <= 3);
    }

    let kept = runtime.unload(&first);
    assert!(budget.used() > 0);
    drop(kept);
    assert_eq!(budget.used(), 0);
    assert!(matches!(answer(&first), Err(shohin_chat::Error::Engine(Error::Stopped))));
    assert_eq!(answer(&second).unwrap(), 5);
}
