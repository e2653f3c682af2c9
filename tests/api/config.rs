//! Sizes and settings as people write them.

use burn_offload::{Error, Grouping, MemorySize, ModelOptions, OffloadConfig};

fn from_file(bytes: &[u8]) -> Result<OffloadConfig, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("offload.json");
    std::fs::write(&path, bytes).unwrap();
    OffloadConfig::from_file(path)
}

#[test]
fn sizes_are_read_as_written_and_print_back_to_the_same() {
    for (text, bytes) in [
        ("4GiB", 4 << 30),
        ("4 GB", 4_000_000_000),
        ("4g", 4 << 30),
        ("1.5GiB", 3 << 29),
        ("512mb", 512_000_000),
        (" 512 MiB ", 512 << 20),
        ("4096B", 4096),
        ("4294967296", 4 << 30),
    ] {
        let size: MemorySize = text.parse().unwrap();
        assert_eq!(size.as_bytes(), Some(bytes), "{text}");
        assert_eq!(size.to_string().parse::<MemorySize>().unwrap(), size);
    }
    assert_eq!("12.5 %".parse::<MemorySize>().unwrap().to_string(), "12.5%");
}

#[test]
fn an_ambiguous_or_impossible_size_is_refused() {
    for text in
        ["4", "0.5", "1,5GiB", "4Gb", "-1GiB", "", "GiB", "4 gigs", "150%", "NaN", "9999999999TiB"]
    {
        let error = text.parse::<MemorySize>().unwrap_err();
        assert!(matches!(error, Error::InvalidSize { .. }), "{text}");
        assert!(error.to_string().starts_with(&format!("`{text}` is not")), "{error}");
    }
}

#[test]
fn a_config_file_opens_in_the_encodings_that_editors_write() {
    let text =
        "{\r\n  \"weight_budget\": \"4 GB\", \"headroom\": \"10%\", \"prefetch\": false\r\n}\r\n";
    let expected = OffloadConfig::new()
        .with_weight_budget(MemorySize::bytes(4_000_000_000))
        .with_headroom("10%".parse().unwrap())
        .with_prefetch(false);
    let marked = format!("\u{feff}{text}");
    let utf16: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in
        [text.as_bytes(), marked.as_bytes(), &utf16, &serde_json::to_vec(&expected).unwrap()]
    {
        assert_eq!(from_file(bytes).unwrap(), expected);
    }
    assert_eq!(from_file(b"{}").unwrap(), OffloadConfig::new());
}

#[test]
fn a_mistake_in_a_config_file_is_named() {
    for (text, cause) in [
        (r#"{ "budget": "4GiB" }"#, "unknown field `budget`"),
        (r#"{ "weight_budget": 4 }"#, "`4` is not a memory size"),
        (r#"{ "weight_budget": "4Gb" }"#, "`4Gb` is not a memory size"),
        ("weight_budget = \"4GiB\"", "not a JSON offload config"),
    ] {
        let error = from_file(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains("offload.json") && error.contains(cause), "{error}");
    }
}

#[test]
fn model_options_keep_their_saved_form() {
    let saved = r#"{ "name": "unet", "grouping": { "blocks": 2 }, "keep_resident": ["^head"] }"#;
    let options = ModelOptions::new().with_name("unet").with_grouping(Grouping::Blocks(2));
    assert_eq!(
        serde_json::from_str::<ModelOptions>(saved).unwrap(),
        options.keep_resident("^head")
    );
}
