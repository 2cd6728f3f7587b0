//! MTP, DFlash and DSpark drafters on a rotated hybrid.

use shohin_formats::BlockType;
use shohin_testkit::{Family, GgufFile, TinyModel};

use crate::mock_hub::MockHub;
use crate::speed_ups::{at_once, in_turn, total};
use crate::support::Sandbox;

const RUN: &str = "run -m model.gguf -p hi -n 1";

fn tiny() -> TinyModel {
    TinyModel { rotation: Some(128), mtp: true, ..TinyModel::narrow().hybrid() }
}

#[test]
fn every_kind_is_recognised_and_gives_the_probabilities_of_a_cold_lone_plain_run() {
    let sandbox = Sandbox::with_model(&tiny().gguf());
    let plain = sandbox.serve("-m model.gguf --spec-type none --no-cache-prompt -np 1");
    assert!(plain.log.contains("speculation: off") && !plain.log.contains("MTP"), "{}", plain.log);
    let plain = in_turn(&plain);
    let cases = [
        (None, "", "MTP head"),
        (Some(tiny().mtp_block()), "--spec-type draft-mtp --backend-sampling", "MTP head"),
        (Some(tiny().old_dflash(Family::Dflash)), "--spec-type draft-dflash", "DFlash drafter"),
        (Some(tiny().dflash(Family::Dflash2)), "--spec-type draft-dflash -ub 20", "DFlash 2 drafter"),
        (Some(tiny().old_dflash(Family::Dspark)), "--cache-ram 2 -np 3", "DSpark drafter"),
    ];
    for (file, flags, kind) in cases {
        let named = file.map_or("", |file| {
            sandbox.write("drafter.gguf", file.to_bytes());
            assert!(sandbox.succeed("inspect drafter.gguf").stdout.contains(kind));
            "-md drafter.gguf"
        });
        let server = sandbox.serve(&format!("-m model.gguf {named} {flags} --spec-draft-n-min 2"));
        assert!(
            server.log.contains(&format!("loaded the {kind}")) && !server.log.contains("warning"),
            "{}",
            server.log
        );
        // How much overlapping requests draft depends on when they arrive, so the others must reach the counts below.
        let answers = [at_once(&server), in_turn(&server), in_turn(&server)].concat();
        for (index, (answer, plain)) in answers.iter().zip(plain.iter().cycle()).enumerate() {
            assert!(
                answer["completion_probabilities"] == plain["completion_probabilities"],
                "{kind}: request {index}"
            );
        }
        let [cached, drafted, accepted] =
            ["cache_n", "draft_n", "draft_n_accepted"].map(|timing| total(&answers, timing));
        assert!(cached > 500 && accepted > 0 && drafted > 1000, "{kind}: {cached} {drafted} {accepted}");
    }
}

#[test]
fn a_drafter_for_another_model_or_with_unknown_parts_is_refused_by_name() {
    let sandbox = Sandbox::with_model(&tiny().gguf());
    let refused = |file: GgufFile, words: &[&str]| {
        sandbox.write("drafter.gguf", file.to_bytes());
        sandbox.assert_refused(&format!("{RUN} -md drafter.gguf"), &[words, &["drafter.gguf"]].concat());
    };
    let changed = |family, change: &dyn Fn(&mut GgufFile)| {
        let mut file = tiny().dflash(family);
        change(&mut file);
        file
    };
    refused(TinyModel { width: 256, ..tiny() }.mtp_block(), &["MTP head", "width is 256", "128"]);
    refused(TinyModel { layers: 4, ..tiny() }.mtp_block(), &["number of blocks is 4"]);
    refused(TinyModel { architecture: "qwen3", ..tiny() }.mtp_block(), &["architecture is qwen3", "qwen35"]);
    refused(TinyModel { width: 256, ..tiny() }.dflash(Family::Dflash2), &["DFlash 2", "width is 256"]);
    refused(TinyModel { layers: 3, ..tiny() }.old_dflash(Family::Dspark), &["DSpark", "3 blocks", "has 2"]);
    refused(
        changed(Family::Dflash, &|file| _ = file.metadata.insert("tokenizer.ggml.mask_token_id", 267)),
        &["token 267"],
    );
    refused(
        changed(Family::Dflash, &|file| _ = file.metadata.insert("dflash.logit_scale", 2.0)),
        &["logit_scale is 2"],
    );
    refused(
        changed(Family::Dflash, &|file| _ = file.metadata.insert("general.architecture", "eagle3")),
        &["EAGLE-3"],
    );
    refused(
        changed(Family::Dflash, &|file| file.tensors.retain(|tensor| !tensor.name.contains("attn_v"))),
        &["attn_v", "missing"],
    );
    refused(
        changed(Family::Dflash, &|file| file.tensors.push(tiny().pruned_head("output.weight", &[1, 2]))),
        &["d2t"],
    );
    refused(
        changed(Family::Dflash, &|file| file.tensor("fc.weight").data[..2].fill(0xff)),
        &["fc.weight", "NaN"],
    );
    for name in ["layer_fusion.weight", "blk.0.attn_sinks.weight", "blk.0.post_attention_norm.weight"] {
        refused(
            changed(Family::Dspark, &|file| file.add(name, &[128], BlockType::F32, vec![0; 512])),
            &[name, "no place"],
        );
    }
}

#[test]
fn spec_type_fetches_its_drafter_and_says_when_it_gets_another() {
    let plain = TinyModel { mtp: false, ..tiny() }.gguf();
    let mut sandbox = Sandbox::with_model(&plain);
    sandbox.assert_refused(&format!("{RUN} --spec-type draft-mtp"), &["no MTP head", "-md"]);

    let files = [
        ("M-PQ2_0.gguf", plain),
        ("M-PQ2_0-MTP-Q8_0.gguf", tiny().gguf()),
        ("M-DFlash2-Q8_0.gguf", tiny().dflash(Family::Dflash2)),
    ];
    let hub = MockHub::start("some/model", files.map(|(name, file)| (name.into(), file.to_bytes())).to_vec());
    sandbox.use_hub(hub.url());
    let log = |flags: &str| sandbox.succeed(&format!("run -p hi -n 1 {flags}")).stderr;
    assert!(log("-hf some/model:PQ2_0 --spec-type draft-dflash").contains("loaded the DFlash 2"));
    assert!(log("-hf some/model:PQ2_0 --spec-type draft-mtp").contains("loaded the MTP"));
    assert!(
        log("-m model.gguf -hfd some/model --spec-type draft-dspark")
            .contains("warning: the drafter is not the DSpark")
    );
}

#[test]
fn a_head_in_the_file_can_be_left_out_and_one_that_is_not_understood_is() {
    let mut file = tiny().gguf();
    assert!(
        Sandbox::with_model(&file)
            .succeed(&format!("{RUN} --spec-type lookup"))
            .stderr
            .contains("speculation: lookup;")
    );
    file.add("blk.2.nextn.extra.weight", &[128], BlockType::F32, vec![0; 512]);
    let log = Sandbox::with_model(&file).succeed(RUN).stderr;
    assert!(log.contains("warning: the model's MTP head is not used: tensor blk.2.nextn.extra"), "{log}");
}
