"""Tokenizers: one public class in front of a backend for each kind of tokenizer."""
