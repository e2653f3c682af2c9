//! Tokenizers, chat templates and end tokens, in the forms that hub folders have.

use serde_json::json;

use crate::folder::{Folder, PROMPT};

const SETTINGS: &str = "tokenizer_config.json";
const RIGHT: &str = "<user> {{ messages[0].content }} <bot>";
const WRONG: &str = "w1 {{ messages[0].content }} w2";

fn templated(template: &str) -> Folder {
    Folder::new().set(SETTINGS, "chat_template", json!(template))
}

fn tokens_of_a_turn() -> Vec<u64> {
    let tokens = Folder::new().run(&format!("<user> {PROMPT} <bot>"), &[]).tokens();
    assert!(tokens != templated(WRONG).tokens() && tokens != Folder::new().tokens());
    tokens
}

#[test]
fn settings_left_over_from_training_do_not_change_the_prompt() {
    let truncation =
        json!({ "direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0 });
    let padding = json!({
        "strategy": { "Fixed": 20 }, "direction": "Right", "pad_to_multiple_of": null,
        "pad_id": 6, "pad_type_id": 0, "pad_token": "<pad>",
    });
    for (key, value) in [("truncation", truncation), ("padding", padding)] {
        assert_eq!(
            Folder::new().set("tokenizer.json", key, value).tokens(),
            Folder::new().tokens()
        );
    }
    let merging = |dropout| {
        let vocabulary = json!({ "a": 10, "b": 11, "ab": 12 });
        let model =
            json!({ "type": "BPE", "dropout": dropout, "vocab": vocabulary, "merges": ["a b"] });
        let folder = Folder::new().set("tokenizer.json", "added_tokens", json!([]));
        folder.set("tokenizer.json", "model", model).run("ab ab ab", &[]).tokens()
    };
    assert_eq!(merging(Some(1.0)), merging(None));
}

#[test]
fn the_template_is_chosen_as_transformers_does() {
    let named =
        json!([{ "name": "rag", "template": WRONG }, { "name": "default", "template": RIGHT }]);
    let expected = tokens_of_a_turn();
    for folder in [
        templated(WRONG).with_text("chat_template.jinja", RIGHT),
        Folder::new().set(SETTINGS, "chat_template", named),
        Folder::new().set(SETTINGS, "chat_template", json!({ "default": RIGHT })),
        templated(WRONG).with_text("additional_chat_templates/default.jinja", RIGHT),
        templated(RIGHT).set("chat_template.json", "chat_template", json!(WRONG)),
        Folder::new().set("chat_template.json", "chat_template", json!(RIGHT)),
    ] {
        assert_eq!(folder.tokens(), expected);
    }
    let nameless = Folder::new().set(SETTINGS, "chat_template", json!({ "rag": RIGHT }));
    nameless.run(PROMPT, &[]).assert_fails(&["`default`"]);
}

#[test]
fn a_template_may_use_python_and_transformers_extensions() {
    let template = "{% set day = strftime_now('%d %b %Y') %}{% for it in messages %}\
        {% if it.role.startswith('us') %}<user> {{ it['content'].strip() }} \
        {% else %}{% generation %}{{ it.content }}{% endgeneration %}{% endif %}\
        {% break %}{% endfor %}{%- generation -%} <bot> {%- endgeneration -%}";
    assert_eq!(templated(template).tokens(), tokens_of_a_turn());
}

/// The expected texts are what Python's Jinja gives with transformers' filters.
#[test]
fn expressions_render_as_they_do_in_python() {
    let folder = |expression| {
        let template = format!(
            "{{% set text %}}{expression}{{% endset %}}{{{{ raise_exception('«' ~ text ~ '»') }}}}"
        );
        let folder = templated(&template).set(SETTINGS, "pad_token", json!({ "content": "<pad>" }));
        folder.set("special_tokens_map.json", "unk_token", json!("<unk>"))
    };
    for (expression, expected) in [
        ("{{ {'b': [1, none], 'a': '<é>'} | tojson }}", r#"{"b": [1, null], "a": "<é>"}"#),
        (
            "{{ {'b': [], 'a': 'é'} | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}",
            "{\n \"a\": \"\\u00e9\",\n \"b\": []\n}",
        ),
        ("{{ tools is none }} {{ none }} {{ eos_token is defined }}", "True None False"),
        ("{{ bos_token + pad_token + unk_token }}", "<s><pad><unk>"),
        ("{% if true %}\r\na\r\n  {% endif %}b", "a\nb"),
        ("{{ 'a,b'.split(',')[-1].upper() }}{{ strftime_now('%Y') | length }}", "B4"),
    ] {
        folder(expression).run(PROMPT, &[]).assert_fails(&[&format!("«{expected}»")]);
    }
}

#[test]
fn a_turn_ends_at_any_end_token_that_the_folder_names() {
    const END: u64 = 5;
    let folder = || {
        let folder = Folder::always_saying("<end>").set("config.json", "eos_token_id", json!(2));
        folder.set("generation_config.json", "eos_token_id", json!(2))
    };
    assert_eq!(folder().tokens(), [END; 6]);
    for (file, key, value) in [
        (SETTINGS, "eos_token", json!("<end>")),
        (SETTINGS, "eos_token", json!({ "content": "<end>" })),
        ("special_tokens_map.json", "eos_token", json!("<end>")),
        ("config.json", "eos_token_id", json!([2, END])),
        ("generation_config.json", "eos_token_id", json!(END)),
    ] {
        assert_eq!(folder().set(file, key, value).tokens(), [END], "{file}");
    }
}

#[test]
fn as_in_jinja_none_is_not_iterable_and_a_text_is_a_sequence() {
    let template = "{% if tools is iterable and tools | length > 0 %}w1 {% endif %}\
        {% if messages[0].content is sequence and messages is iterable %}w2{% endif %}";
    let outcome = Folder::new().with_text("chat_template.jinja", template).run(PROMPT, &[]);
    assert_eq!(Folder::words(&outcome.json()["prompt_tokens"]), "w2");
}
