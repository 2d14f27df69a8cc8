//! `#[derive(Message)]`. This crate is internal and has no stable API: depend on `postroad`.

use proc_macro::TokenStream;
use quote::quote;
use syn::punctuated::Punctuated;
use syn::{DeriveInput, Error, LitStr, Member, Token, Type, parse_macro_input};

/// Implements `Message`.
///
/// | In `#[message(…)]` | Meaning |
/// |---|---|
/// | `name = "order-placed"` | The stored name. Required, so that it never depends on a Rust path. |
/// | `key = order_id` | The field whose `Display` text orders the message. It may be a path: `order.id`. |
/// | `queue = "orders"` | The queue that it is sent to and handled on, unless the app routes it. |
/// | `formerly = "order-made"` | An earlier name. Give it once for each, the newest first. |
/// | `subject = customer` | The field whose `Display` text names whom it is about. Its `Protected` fields must be theirs. |
/// | `encrypt` | Its whole body is encrypted, under the key of its subject. |
/// | `codec = Postcard` | The `Codec` of its body, in place of JSON. |
#[proc_macro_derive(Message, attributes(message))]
pub fn derive_message(input: TokenStream) -> TokenStream {
    expand(&parse_macro_input!(input as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

#[derive(Default)]
struct Attributes {
    name: Option<LitStr>,
    key: Option<Punctuated<Member, Token![.]>>,
    subject: Option<Punctuated<Member, Token![.]>>,
    encrypt: bool,
    queue: Option<LitStr>,
    formerly: Vec<LitStr>,
    codec: Option<Type>,
}

fn attributes(input: &DeriveInput) -> syn::Result<Attributes> {
    let mut found = Attributes::default();
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("message")) {
        attribute.parse_nested_meta(|meta| {
            let option = meta.path.get_ident().map(ToString::to_string).unwrap_or_default();
            let repeated = match option.as_str() {
                "name" => found.name.replace(meta.value()?.parse()?).is_some(),
                "key" => found.key.replace(Punctuated::parse_separated_nonempty(meta.value()?)?).is_some(),
                "subject" => {
                    found.subject.replace(Punctuated::parse_separated_nonempty(meta.value()?)?).is_some()
                }
                "encrypt" => std::mem::replace(&mut found.encrypt, true),
                "queue" => found.queue.replace(meta.value()?.parse()?).is_some(),
                "codec" => found.codec.replace(meta.value()?.parse()?).is_some(),
                "formerly" => {
                    found.formerly.push(meta.value()?.parse()?);
                    false
                }
                _ => {
                    return Err(meta.error(
                        "expected `name`, `key`, `queue`, `formerly`, `subject`, `encrypt` or `codec`",
                    ));
                }
            };
            if repeated { Err(meta.error(format!("`{option}` is given twice"))) } else { Ok(()) }
        })?;
    }
    Ok(found)
}

fn expand(input: &DeriveInput) -> syn::Result<proc_macro2::TokenStream> {
    let Attributes { name, key, subject, encrypt, queue, formerly, codec } = attributes(input)?;
    let name = name.ok_or_else(|| {
        Error::new_spanned(&input.ident, "a message needs a stored name: add `#[message(name = \"…\")]`")
    })?;
    let codec = codec.map_or_else(|| quote!(::postroad::Json), |codec| quote!(#codec));
    let queue = queue.map(|queue| {
        quote!(const QUEUE: ::core::option::Option<&'static str> = ::core::option::Option::Some(#queue);)
    });
    if encrypt && subject.is_none() {
        return Err(Error::new_spanned(&input.ident, "`encrypt` needs a subject: add `subject = FIELD`"));
    }
    let [key, subject] = [(quote!(key), key), (quote!(subject), subject)].map(|(method, path)| {
        path.map(|path| {
            quote! {
                fn #method(&self) -> ::core::option::Option<::std::string::String> {
                    ::core::option::Option::Some(::std::string::ToString::to_string(&self.#path))
                }
            }
        })
    });
    let ident = &input.ident;
    let (impl_generics, type_generics, where_clause) = input.generics.split_for_impl();
    Ok(quote! {
        impl #impl_generics ::postroad::Message for #ident #type_generics #where_clause {
            const NAME: &'static str = #name;
            const FORMERLY: &'static [&'static str] = &[#(#formerly),*];
            #queue
            const ENCRYPTED: bool = #encrypt;
            type Codec = #codec;
            #key
            #subject
        }
    })
}
