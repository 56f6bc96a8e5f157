"""Plain dicts in, one self-contained HTML page out. `content.py` describes the dicts."""

from .page import check_page_path as check_page_path
from .page import notebook_frame as notebook_frame
from .page import page_html as page_html
from .page import write_page as write_page
