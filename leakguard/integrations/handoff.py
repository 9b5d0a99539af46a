def lightning_callbacks() -> list[object]:
    return []
