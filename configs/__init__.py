"""The configs that ship with Headrace."""
