//! Parses `--call 'LIB:SYMBOL(ARGS)->TYPE=EXPECTED'`, and `--check`.

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::scenario::{Expect, Returns, Rule, Step};

/// A step whose `library` is still the path as typed.
pub fn parse(text: &str) -> Result<Step> {
    let CallParts {
        library,
        symbol,
        rest,
    } = split(text)
        .context("write LIB:SYMBOL(ARGS)=EXPECTED, such as 'libm.so.6:fegetround()=0'")?;

    let (arguments, rest) = match rest.strip_prefix('(') {
        Some(inner) => inner
            .rsplit_once(')')
            .context("the arguments have no closing parenthesis")?,
        None => ("", rest),
    };
    let args = list(arguments).map_err(|_| {
        anyhow!(
            "the arguments `{arguments}` are not integers and \"quoted strings\" between commas"
        )
    })?;
    let (returns, rest) = return_type(rest.trim())?;
    ensure!(
        rest.is_empty() || rest.starts_with('='),
        "`{rest}` follows the arguments, where =EXPECTED belongs"
    );
    let expect = rest
        .strip_prefix('=')
        .map(|expected| expectation(expected.trim()))
        .transpose()?;
    Ok(Step {
        library: library.into(),
        call: symbol.into(),
        args,
        returns,
        expect,
        ..Step::default()
    })
}

struct CallParts<'a> {
    library: &'a str,
    symbol: &'a str,
    rest: &'a str,
}

/// Paths and string arguments may both hold colons; ours is the first that a symbol follows.
fn split(text: &str) -> Option<CallParts<'_>> {
    for (colon, _) in text.match_indices(':') {
        let library = &text[..colon];
        let call = text[colon + 1..].trim();
        let end = call
            .find(|c: char| !c.is_alphanumeric() && !"_.$".contains(c))
            .unwrap_or(call.len());
        let (symbol, rest) = (&call[..end], call[end..].trim_start());
        let is_call = !symbol.is_empty()
            && (rest.is_empty() || rest.starts_with(['(', '=']) || rest.starts_with("->"));
        if !library.is_empty() && is_call {
            return Some(CallParts {
                library,
                symbol,
                rest,
            });
        }
    }
    None
}

/// Takes `->TYPE` from the front of `text`, if it is there.
fn return_type(text: &str) -> Result<(Returns, &str)> {
    let Some(text) = text.strip_prefix("->") else {
        return Ok((Returns::Int, text));
    };
    let (name, rest) = text.split_at(text.find('=').unwrap_or(text.len()));
    let returns = word(name.trim())
        .with_context(|| format!("the type `{name}` is not int, int64, pointer or void"))?;
    Ok((returns, rest))
}

/// One of the words that a scenario file has for a `T`.
fn word<T: DeserializeOwned>(text: &str) -> Option<T> {
    T::deserialize(toml::Value::from(text)).ok()
}

fn expectation(text: &str) -> Result<Expect> {
    if let Some(rule) = word::<Rule>(text) {
        return Ok(Expect::Rule(rule));
    }
    let inner = text
        .strip_prefix('[')
        .and_then(|inner| inner.strip_suffix(']'))
        .unwrap_or(text);
    match list::<i64>(&inner.replace('|', ",")).as_deref() {
        Ok(&[value]) => Ok(Expect::One(value)),
        Ok(values) if !values.is_empty() => Ok(Expect::AnyOf(values.into())),
        _ => Err(anyhow!(
            "the expected result `{text}` is not an integer, a list such as 0,100, \
             `any`, `nonzero`, `same` or `serial`"
        )),
    }
}

/// Values are written as in a scenario file.
fn list<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    let array = format!("[{text}]");
    let deserializer = toml::de::ValueDeserializer::parse(&array)?;
    Ok(Vec::deserialize(deserializer)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::scenario::Argument;

    #[test]
    fn paths_and_strings_may_hold_the_separators() {
        let step = parse(r#"/a:b/lib=(1).so:f(-1, "x:y)=2,", 0x10) = 0,100"#).unwrap();
        assert_eq!(
            (step.library.as_str(), step.call.as_str()),
            ("/a:b/lib=(1).so", "f")
        );
        assert_eq!(
            step.args,
            [
                Argument::Integer(-1),
                Argument::Text("x:y)=2,".into()),
                Argument::Integer(16)
            ]
        );
        assert_eq!(step.expect, Some(Expect::AnyOf(vec![0, 100])));
    }

    #[test]
    fn arguments_and_result_have_defaults() {
        let step = parse("libz.so.1:f").unwrap();
        assert!(step.args.is_empty() && step.allows(0) && !step.allows(1));
        assert!(parse("l:f=any").unwrap().allows(7));
        let pointer = parse("l:f() -> pointer").unwrap();
        assert!(pointer.allows(1 << 32) && !pointer.allows(0));
        assert!(!parse("l:f->int64=0").unwrap().allows(1 << 32));
    }

    #[test]
    fn each_mistake_is_named() {
        let cases = [
            ("f", "LIB:SYMBOL"),
            ("l:", "LIB:SYMBOL"),
            ("l:f(1", "parenthesis"),
            ("l:f(x)", "quoted"),
            ("l:f()3", "follows"),
            ("l:f=", "expected"),
            ("l:f->long", "int64"),
        ];
        for (text, cause) in cases {
            assert!(
                parse(text).unwrap_err().to_string().contains(cause),
                "{text}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn nothing_panics(text in r#"[a-cé:()=,"'\\\[\]{}0-9x| -]{0,24}|\PC*"#) {
            if let Ok(step) = parse(&text) {
                prop_assert!(!step.call.is_empty() && !step.library.is_empty());
            }
        }
    }
}
