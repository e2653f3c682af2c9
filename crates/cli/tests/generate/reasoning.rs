//! A reply's reasoning, apart from its answer.

use serde_json::{Map, Value, json};

use crate::conversation::chat;
use crate::folder::Folder;
use crate::program::bare;
use crate::run;

const SPECIAL: &str = "<unk> <|channel> <channel|> <|channel|> <|message|> <|start|> <|end|> <eos>";
const PLAIN: [&str; 11] = [
    "<think>",
    "</think>",
    "\n",
    "hm",
    "so",
    "yes",
    "thought",
    "analysis",
    "final",
    "assistant",
    "q",
];
const QWEN: &str = "{% for it in messages %}{{ it.content }}{% endfor %}<think>\n\
    {%- if enable_thinking is false %}</think>{% endif %}";

/// A model that replies with these tokens.
fn reciting(template: &str, script: &str) -> Folder {
    let words = Vec::from_iter(SPECIAL.split(' ').chain(PLAIN));
    let id = |word| words.iter().position(|it| *it == word).expect(word);
    let added = words.iter().enumerate().map(|(id, word)| {
        json!({
            "id": id, "content": word, "special": SPECIAL.split(' ').any(|it| it == *word),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let vocab = Map::from_iter(words.iter().map(|&it| (it.to_owned(), Value::from(id(it)))));
    let script = Vec::from_iter(script.split(' ').chain(["<eos>"]).map(id));
    let biases = (1..=script.len()).map(|len| json!([script[..len], 1000 << len]));
    Folder::new()
        .set(
            "tokenizer.json",
            "model",
            json!({ "type": "WordLevel", "unk_token": "<unk>", "vocab": vocab }),
        )
        .set("tokenizer.json", "added_tokens", added.collect())
        .set("tokenizer.json", "decoder", json!({ "type": "Fuse" }))
        .set("generation_config.json", "sequence_bias", biases.collect())
        .set("generation_config.json", "eos_token_id", id("<eos>").into())
        .with_text("chat_template.jinja", template)
}

fn parts(template: &str, script: &str, flags: &[&str]) -> [String; 2] {
    let (folder, mut command) = (reciting(template, script).write(), crate::program("generate"));
    let outcome = run(command.args(["-p", "q", "-m"]).arg(folder.path()).args(flags));
    ["reasoning", "text"].map(|it| outcome.json()[it].as_str().unwrap().to_owned())
}

#[test]
fn each_familys_frame_is_taken_off() {
    let harmony = "<|channel|> analysis <|message|> hm so <|end|> <|start|> assistant <|channel|> final \
        <|message|> yes";
    for (template, script) in [
        (QWEN, "hm so \n </think> \n yes"),
        ("q", "<think> \n hm so </think> yes"),
        ("q", "<|channel> thought \n hm so <channel|> yes"),
        ("<|start|>assistant", harmony),
    ] {
        assert_eq!(parts(template, script, &[]), ["hmso", "yes"], "{script}");
    }
}

#[test]
fn tags_within_an_answer_or_a_raw_text_stay_and_stop_strings_see_only_the_answer() {
    assert_eq!(parts("q", "so <think> hm </think>", &[]), ["", "so<think>hm</think>"]);
    assert_eq!(parts("q", "<think> hm </think>", &["--raw"]), ["", "<think>hm</think>"]);
    assert_eq!(parts(QWEN, "hm so </think> yes so q", &["--stop", "so"]), ["hmso", "yes"]);
    assert_eq!(parts(QWEN, "hm so </think> yes", &["-n", "2"]), ["hmso", ""]);
}

#[test]
fn it_is_turned_off_where_the_template_allows() {
    assert_eq!(parts(QWEN, "yes", &["--think"]), ["yes", ""]);
    assert_eq!(parts(QWEN, "yes", &["--no-think"]), ["", "yes"]);
    reciting("q", "yes").run("q", &["--no-think"]).assert_says(&["no switch for reasoning"]);
}

#[test]
fn it_goes_to_stderr_and_stays_out_of_a_conversation() {
    let (folder, mut command) = (reciting(QWEN, "hm so </think> yes"), bare());
    let written = folder.write();
    command.args(["generate", "--backend", "cpu", "-p", "q", "-m"]).arg(written.path());
    let output = command.output().unwrap();
    assert_eq!(output.stdout, b"yes\n");
    assert!(output.stderr.starts_with(b"hmso\n"), "{output:?}");

    let (turns, _) = chat(&folder, "q\nq", &[]);
    let lengths = [0, 1].map(|turn| turns[turn]["prompt_tokens"].as_array().unwrap().len());
    assert_eq!(lengths, [2, 4]);
}
