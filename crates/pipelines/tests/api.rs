//! The pipelines as a Rust program calls them. The program's tests cover files and options.

use std::sync::{Arc, Mutex};
use std::thread;

use burn_offload_pipelines::{
    Cancel, DiffusionOptions, DiffusionPipeline, DiffusionRequest, Error, Event, Processor,
    StopReason, TextOptions, TextPipeline, TextRequest,
};
use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

fn text_options() -> TextOptions {
    let mut options = TextOptions::new(format!("{FIXTURES}/gguf/llama-00001-of-00002.gguf"));
    options.run.processor = Processor::Cpu;
    options
}

/// A request, and the tokens that transformers gives for it.
fn known_request() -> (TextRequest, Value) {
    let path = format!("{FIXTURES}/gguf/expected.json");
    let mut expected: Value = burn_offload_hub::read_json(path.as_ref()).unwrap();
    let mut request = TextRequest::raw(expected["prompt"].as_str().unwrap());
    request.max_tokens = Some(6);
    (request, expected["tokens"].take())
}

fn image_pipeline() -> DiffusionPipeline {
    let mut options = DiffusionOptions::new(format!("{FIXTURES}/pipeline/model"));
    options.run.processor = Processor::Cpu;
    DiffusionPipeline::load(options, |_| {}).unwrap()
}

fn kite() -> DiffusionRequest {
    let mut request = DiffusionRequest::new("a red kite");
    [request.height, request.width, request.steps, request.text_tokens] = [32, 48, 2, 16].map(Some);
    request
}

#[test]
fn the_events_add_up_to_the_load_and_the_reply_on_any_thread() {
    let loaded = Arc::new(Mutex::new(None));
    let last = loaded.clone();
    let on_load = move |event: Event| {
        if let Event::Load { done, total, .. } = event {
            *last.lock().unwrap() = Some(done == total);
        }
    };
    let mut pipeline = TextPipeline::load(text_options(), on_load).unwrap();
    assert_eq!(*loaded.lock().unwrap(), Some(true));

    let on_another_thread = thread::spawn(move || {
        let ((request, expected), mut tokens, mut text) =
            (known_request(), Vec::new(), String::new());
        let on_event = |event: Event| match event {
            Event::Token(id) => tokens.push(id),
            Event::Text(piece) => text += piece,
            _ => {}
        };
        let reply = pipeline.reply(&request, on_event).unwrap();
        assert_eq!(json!(tokens), expected);
        assert_eq!((reply.tokens, reply.text), (tokens, text));
    });
    on_another_thread.join().unwrap();
}

#[test]
fn a_cancelled_reply_has_its_tokens_so_far_and_the_next_is_whole() {
    let mut pipeline = TextPipeline::load(text_options(), |_| {}).unwrap();
    let ((mut request, expected), mut tokens) = (known_request(), 0);
    let cancel_at_the_second = |event: Event| {
        tokens += usize::from(matches!(event, Event::Token(_)));
        if tokens == 2 {
            request.cancel.cancel();
        }
    };
    let reply = pipeline.reply(&request, cancel_at_the_second).unwrap();
    assert_eq!(reply.stop_reason, StopReason::Cancelled);
    assert_eq!(json!(reply.tokens), json!([expected[0], expected[1]]));

    request.cancel = Cancel::default();
    assert_eq!(json!(pipeline.reply(&request, |_| {}).unwrap().tokens), expected);
}

#[test]
fn a_load_can_be_cancelled() {
    let options = text_options();
    options.run.cancel.cancel();
    assert!(matches!(TextPipeline::load(options, |_| {}), Err(Error::Cancelled)));
}

#[test]
fn a_bad_request_is_an_error_and_leaves_the_pipeline_usable() {
    let mut pipeline = TextPipeline::load(text_options(), |_| {}).unwrap();
    let (request, expected) = known_request();
    let mut bad = request.clone();
    bad.sampling.temperature = Some(f32::NAN);
    assert!(pipeline.reply(&bad, |_| {}).unwrap_err().to_string().contains("temperature"));
    assert_eq!(json!(pipeline.reply(&request, |_| {}).unwrap().tokens), expected);
}

#[test]
fn a_picture_reports_its_stages_and_steps_and_a_second_seed_encodes_nothing() {
    let mut pipeline = image_pipeline();
    let mut draw = |seed| {
        let (mut request, mut events) = (kite(), Vec::new());
        request.seed = seed;
        let on_event = |event: Event| match event {
            Event::StageEnded { model, .. } => events.push(model.to_owned()),
            Event::Step { done, total, .. } => events.push(format!("{done}/{total}")),
            _ => {}
        };
        (pipeline.draw(&request, on_event).unwrap(), events)
    };
    let [first, second, again] = [0, 1, 0].map(&mut draw);
    assert_eq!(first.1, ["CLIP", "T5", "1/2", "2/2", "Flux", "VAE"]);
    assert_eq!(second.1, first.1[2..]);
    assert!(first.0 == again.0 && first.0 != second.0);
    assert_eq!((first.0.width, first.0.height, first.0.rgb.len()), (48, 32, 48 * 32 * 3));
}

#[test]
fn a_picture_is_cancelled_after_its_present_step() {
    let (mut pipeline, request, mut steps) = (image_pipeline(), kite(), 0);
    let outcome = pipeline.draw(&request, |event| {
        if let Event::Step { .. } = event {
            steps += 1;
            request.cancel.cancel();
        }
    });
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(steps, 1);
    pipeline.draw(&kite(), |_| {}).unwrap();
}

#[test]
fn a_videos_decoding_stops_at_a_cancel_or_a_failed_write_and_the_next_is_whole() {
    const FRAMES: usize = 33;
    let mut options = DiffusionOptions::new(format!("{FIXTURES}/diffusion/wan"));
    options.run.processor = Processor::Cpu;
    let (mut pipeline, mut request) = (DiffusionPipeline::load(options, |_| {}).unwrap(), kite());
    (request.frames, request.steps) = (Some(FRAMES), Some(1));
    let latents = pipeline.denoise(&request, |_| {}).unwrap();
    let mut decode = |at_the_second: &dyn Fn(&Cancel) -> Result<(), Error>| {
        let (cancel, mut frames) = (Cancel::default(), Vec::new());
        let write = |frame| {
            frames.push(frame);
            if frames.len() == 2 { at_the_second(&cancel) } else { Ok(()) }
        };
        (pipeline.decode(&latents, &cancel, |_| {}, write), frames)
    };

    let (outcome, before_cancel) = decode(&|cancel| {
        cancel.cancel();
        Ok(())
    });
    assert!(matches!(outcome, Err(Error::Cancelled)));
    let (outcome, before_failure) = decode(&|_| Err(Error::Failed("the disk is full".to_owned())));
    assert!(outcome.unwrap_err().to_string().contains("the disk is full"));
    let (outcome, all) = decode(&|_| Ok(()));
    outcome.unwrap();
    assert!(all.len() == FRAMES && before_cancel == all[..2] && before_failure == all[..2]);
}
