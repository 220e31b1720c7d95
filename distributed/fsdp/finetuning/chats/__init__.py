"""Chats: their forms, and the tokens that a chat template makes of them."""
