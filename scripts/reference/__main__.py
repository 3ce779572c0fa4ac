from scripts.reference import PAGES, regenerate

for page in PAGES:
    page.write_text(regenerate(page.read_text(encoding="utf-8")), encoding="utf-8")
